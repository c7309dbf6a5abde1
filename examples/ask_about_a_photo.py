"""Asks three questions about one image, which is encoded and prefilled once: python ask_about_a_photo.py FILE"""

import sys

import edgeinfer

model = edgeinfer.load("HuggingFaceTB/SmolVLM-256M-Instruct")
for question in ("What is this?", "Which colors do you see?", "Is it indoors or outdoors?"):
    parts = [{"type": "image", "image": sys.argv[1]}, {"type": "text", "text": question}]
    result = model.generate([{"role": "user", "content": parts}], split_images=False, max_new_tokens=40)
    stats = result.stats
    print(f"{question} {result.text.strip()} [first token after {stats.vision_s + stats.prefill_s:.2f} s]")
