"""The tensor names and shapes that a config implies, in each architecture's published layout."""


def shapes(config):
    text = config.get("text_config", config)
    model_type, hidden_size, vocab_size = text["model_type"], text["hidden_size"], text["vocab_size"]
    prefix, head = "model.language_model" if text is not config else "model", "lm_head"
    if config["model_type"] == "gemma3":
        prefix, head = "language_model.model", "language_model.lm_head"
    tensor_shapes = {f"{prefix}.embed_tokens.weight": (vocab_size, hidden_size)}
    if not text["tie_word_embeddings"]:
        tensor_shapes |= get_linear_shapes(head, vocab_size, hidden_size, model_type == "phi")
    tensor_shapes |= (
        get_layer_norm_shapes(f"{prefix}.final_layernorm", hidden_size)
        if model_type == "phi"
        else {f"{prefix}.norm.weight": (hidden_size,)}
    )
    for index in range(text["num_hidden_layers"]):
        recurrent = "layer_types" in text and text["layer_types"][index] == "linear_attention"
        layer = (
            (_get_delta_net_shapes(text) if recurrent else _get_attention_shapes(text))
            | _get_mlp_shapes(text)
            | _get_norm_shapes(text)
        )
        tensor_shapes |= {f"{prefix}.layers.{index}.{name}": shape for name, shape in layer.items()}
    return tensor_shapes


def get_linear_shapes(name, n, k, bias=False):
    return {f"{name}.weight": (n, k)} | ({f"{name}.bias": (n,)} if bias else {})


def get_layer_norm_shapes(name, hidden_size):
    return {f"{name}.weight": (hidden_size,), f"{name}.bias": (hidden_size,)}


def _get_attention_shapes(config):
    model_type, hidden_size, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim", hidden_size // heads)
    queries, keys = heads * size, config["num_key_value_heads"] * size
    bias = config.get("attention_bias", False) or model_type == "phi"
    tensor_shapes = get_linear_shapes(
        "self_attn.dense" if model_type == "phi" else "self_attn.o_proj", hidden_size, queries, bias
    )
    if model_type == "phi3":
        return tensor_shapes | get_linear_shapes("self_attn.qkv_proj", queries + 2 * keys, hidden_size)
    gates = queries if model_type == "qwen3_5_text" else 0
    for name, n in {"q": queries + gates, "k": keys, "v": keys}.items():
        tensor_shapes |= get_linear_shapes(
            f"self_attn.{name}_proj", n, hidden_size, bias or model_type.startswith("qwen2")
        )
    if model_type.startswith(("qwen3", "gemma3")):
        tensor_shapes |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    return tensor_shapes


def _get_delta_net_shapes(config):
    hidden_size, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    tensor_shapes = {"A_log": (heads,), "dt_bias": (heads,), "norm.weight": (size,)} | get_linear_shapes(
        "out_proj", hidden_size, heads * size
    )
    tensor_shapes["conv1d.weight"] = channels, 1, config["linear_conv_kernel_dim"]
    for name, n in {"qkv": channels, "z": heads * size, "a": heads, "b": heads}.items():
        tensor_shapes |= get_linear_shapes(f"in_proj_{name}", n, hidden_size)
    return {f"linear_attn.{name}": shape for name, shape in tensor_shapes.items()}


def _get_mlp_shapes(config):
    hidden_size, intermediate_size, bias = (
        config["hidden_size"],
        config["intermediate_size"],
        config.get("mlp_bias", False),
    )
    if config["model_type"] == "phi":
        return get_linear_shapes("mlp.fc1", intermediate_size, hidden_size, True) | get_linear_shapes(
            "mlp.fc2", hidden_size, intermediate_size, True
        )
    down = get_linear_shapes("mlp.down_proj", hidden_size, intermediate_size, bias)
    if config["model_type"] == "phi3":
        return down | get_linear_shapes("mlp.gate_up_proj", 2 * intermediate_size, hidden_size)
    return (
        down
        | get_linear_shapes("mlp.gate_proj", intermediate_size, hidden_size, bias)
        | get_linear_shapes("mlp.up_proj", intermediate_size, hidden_size, bias)
    )


def _get_norm_shapes(config):
    if config["model_type"] == "phi":
        return get_layer_norm_shapes("input_layernorm", config["hidden_size"])
    names = ["input", "post_attention"]
    if config["model_type"].startswith(("gemma2", "gemma3")):
        names += ["pre_feedforward", "post_feedforward"]
    return {f"{name}_layernorm.weight": (config["hidden_size"],) for name in names}
