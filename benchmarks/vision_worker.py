"""Times transformers from an image file to the first token. Reads one request per line, and prints seconds."""

import json
import sys
import time

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

source, threads = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(threads)
processor = AutoProcessor.from_pretrained(source)
models = {
    name: AutoModelForImageTextToText.from_pretrained(source, dtype=getattr(torch, name)) for name in sys.argv[3:]
}
print(type(processor.image_processor).__name__, flush=True)
for line in sys.stdin:
    dtype, path, question, split = json.loads(line)
    start = time.perf_counter()
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(path)], do_image_splitting=split, return_tensors="pt")
    with torch.inference_mode():
        models[dtype].generate(**inputs.to(getattr(torch, dtype)), max_new_tokens=1, do_sample=False)
    print(time.perf_counter() - start, flush=True)
