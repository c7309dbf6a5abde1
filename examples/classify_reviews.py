"""Classifies several texts in one batch. A schema constrains each completion to valid JSON, which needs llguidance."""

import json

import edgeinfer

REVIEWS = ["The battery died after two days.", "Light, quiet and half the price. I love it.", "It broke. Avoid."]
SCHEMA = {
    "type": "object",
    "properties": {"sentiment": {"enum": ["positive", "negative"]}},
    "required": ["sentiment"],
    "additionalProperties": False,
}

prompts = [f"Is this review positive or negative? Answer in JSON.\n\n{review}" for review in REVIEWS]
for review, result in zip(REVIEWS, edgeinfer.load().generate_batch(prompts, schema=SCHEMA), strict=True):
    print(json.loads(result.text)["sentiment"], review, sep="\t")
