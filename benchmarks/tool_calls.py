"""Measures how often a model calls the right tool, with the right arguments, and only when it should.

    python benchmarks/tool_calls.py [MODEL...] [--split tuning|held-out] [--verbose]

The requests and their expected results are model-labelled. The two splits have no tool in common. Use only the tuning
split while changing edgeinfer/inputs/tool_prompt.py. Decoding is greedy, so a run is repeatable.
"""

import argparse
from collections import Counter
from dataclasses import dataclass
from typing import Any

import edgeinfer
from edgeinfer.structured.completion_parser import UNKNOWN_TOOL_TEXT

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
CATEGORIES = ("command", "no tool fits", "small talk", "tool result")
MAX_NEW_TOKENS = 64
MAX_TEXT_TOKENS = 28  # enough to score a completion that is not a call


@dataclass(frozen=True)
class Case:
    category: str
    messages: list[dict[str, Any]]
    expected_call: tuple[str, dict[str, Any]] | None = None
    expected_text: str = ""


def make_tool(name: str, description: str, /, **properties: str | dict[str, Any]) -> dict[str, Any]:
    """Each property is a type name or a schema. All are required."""
    schemas = {key: {"type": value} if isinstance(value, str) else value for key, value in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(schemas)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def expect_call(request: str, name: str, /, **arguments: Any) -> Case:
    return Case("command", [{"role": "user", "content": request}], (name, arguments))


def expect_decline(request: str) -> Case:
    return Case("no tool fits", [{"role": "user", "content": request}])


def expect_chat(request: str) -> Case:
    return Case("small talk", [{"role": "user", "content": request}])


def expect_report(command: Case, tool_result: str, expected_text: str) -> Case:
    assert command.expected_call is not None
    name, arguments = command.expected_call
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [
        *command.messages,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": tool_result},
    ]
    return Case("tool result", messages, expected_text=expected_text)


Suite = tuple[list[dict[str, Any]], list[Case]]  # the tools on offer, and the requests

TUNING: list[Suite] = [
    (
        [make_tool("turn_on", "Turn on a device", name="string")],
        [
            expect_call("Turn on the fan", "turn_on", name="fan"),
            expect_call("Switch on the kitchen light", "turn_on", name="kitchen light"),
            expect_call("Could you put the heater on, please?", "turn_on", name="heater"),
            expect_call("turn the TV on", "turn_on", name="TV"),
            expect_decline("Lock the door"),
            expect_decline("Order a pizza"),
            expect_chat("Hello, how are you?"),
            expect_report(expect_call("Turn on the radio", "turn_on", name="radio"), "The radio is now on", "radio"),
        ],
    ),
    (
        [make_tool("get_weather", "Get the current weather in a city", city={"type": "string", "description": "City"})],
        [
            expect_call("What's the weather in Paris?", "get_weather", city="Paris"),
            expect_call("Is it raining in Nairobi right now?", "get_weather", city="Nairobi"),
            expect_decline("Book a flight to Rome"),
            expect_chat("What is the capital of Japan?"),
            expect_chat("Thanks, that's all."),
            expect_report(expect_call("How warm is it in Oslo?", "get_weather", city="Oslo"), '{"celsius": 17}', "17"),
        ],
    ),
    (
        [
            make_tool("set_timer", "Start a countdown timer", minutes="integer"),
            make_tool("play_music", "Play music by an artist", artist="string"),
            make_tool("set_volume", "Set the speaker volume", level={"type": "integer", "minimum": 0, "maximum": 100}),
            make_tool("get_time", "Get the current time"),
        ],
        [
            expect_call("Set a timer for 12 minutes", "set_timer", minutes=12),
            expect_call("Play something by Nina Simone", "play_music", artist="Nina Simone"),
            expect_call("Volume to 35", "set_volume", level=35),
            expect_call("What time is it?", "get_time"),
            expect_call("I'd like to hear Queen", "play_music", artist="Queen"),
            expect_decline("Send an email to my boss"),
            expect_chat("Tell me a joke"),
            expect_report(expect_call("What's the time?", "get_time"), "14:05", "05"),
        ],
    ),
    (
        [
            make_tool("move_robot", "Drive the robot", direction={"enum": ["forward", "backward"]}, meters="number"),
            make_tool("set_gripper", "Open or close the gripper", open="boolean"),
        ],
        [
            expect_call("Drive forward 2.5 meters", "move_robot", direction="forward", meters=2.5),
            expect_call("Go backward by 1 meter", "move_robot", direction="backward", meters=1),
            expect_call("Open the gripper", "set_gripper", open=True),
            expect_call("Close the gripper", "set_gripper", open=False),
            expect_decline("Take a photo"),
            expect_chat("Who wrote Hamlet?"),
        ],
    ),
]

HELD_OUT: list[Suite] = [
    (
        [make_tool("open_app", "Open an application", app="string")],
        [
            expect_call("Open the calculator", "open_app", app="calculator"),
            expect_call("Launch Firefox", "open_app", app="Firefox"),
            expect_call("can you start spotify", "open_app", app="spotify"),
            expect_call("Please open the calendar.", "open_app", app="calendar"),
            expect_decline("Water the plants"),
            expect_decline("Call my sister"),
            expect_chat("Good evening!"),
            expect_report(expect_call("Open Maps", "open_app", app="Maps"), "Error: Maps is not installed", "install"),
        ],
    ),
    (
        [make_tool("track_order", "Look up the status of an order", order_id={"type": "integer", "minimum": 1})],
        [
            expect_call("Where is order 48213?", "track_order", order_id=48213),
            expect_call("Check the status of my order, number 907", "track_order", order_id=907),
            expect_decline("Change my password"),
            expect_chat("How many legs does a spider have?"),
            expect_chat("You've been very helpful."),
            expect_report(
                expect_call("Track order 55", "track_order", order_id=55), '{"status": "shipped"}', "shipped"
            ),
        ],
    ),
    (
        [
            make_tool("send_message", "Send a text message", recipient="string", text="string"),
            make_tool(
                "add_to_list", "Add items to the shopping list", items={"type": "array", "items": {"type": "string"}}
            ),
            make_tool("get_battery", "Get the battery level"),
            make_tool("set_wifi", "Enable or disable Wi-Fi", enabled="boolean"),
        ],
        [
            expect_call(
                'Send Maria the message "running late"', "send_message", recipient="Maria", text="running late"
            ),
            expect_call("Add eggs and rice to my shopping list", "add_to_list", items=["eggs", "rice"]),
            expect_call("How much battery is left?", "get_battery"),
            expect_call("Disable the Wi-Fi", "set_wifi", enabled=False),
            expect_call("Put coffee on the shopping list", "add_to_list", items=["coffee"]),
            expect_decline("Start the dishwasher"),
            expect_chat("What's your favorite color?"),
            expect_report(expect_call("Check the battery", "get_battery"), '{"percent": 64}', "64"),
        ],
    ),
    (
        [
            make_tool("set_thermostat", "Set a room's temperature", room="string", degrees="number"),
            make_tool("move_blinds", "Raise or lower the blinds", position={"enum": ["up", "down"]}),
        ],
        [
            expect_call("Set the bedroom to 19.5 degrees", "set_thermostat", room="bedroom", degrees=19.5),
            expect_call("Make it 22 degrees in the office", "set_thermostat", room="office", degrees=22),
            expect_call("Lower the blinds", "move_blinds", position="down"),
            expect_call("Blinds up", "move_blinds", position="up"),
            expect_decline("Feed the cat"),
            expect_chat("Why is the sky blue?"),
        ],
    ),
]
SPLITS = {"tuning": TUNING, "held-out": HELD_OUT}


def normalize_value(value: Any) -> Any:
    """Strings match regardless of case, underscores and a leading article."""
    if isinstance(value, dict):
        return {key: normalize_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [normalize_value(item) for item in value]
    return value.casefold().replace("_", " ").removeprefix("the ") if isinstance(value, str) else value


def run_case(model: edgeinfer.Model, tools: list[dict[str, Any]], case: Case) -> tuple[str, list[tuple[str, Any]]]:
    """Returns the completion's text and its calls."""
    text = ""
    calls = []
    chunks = model.stream(case.messages, tools=tools, temperature=0, max_new_tokens=MAX_NEW_TOKENS)
    for token_count, chunk in enumerate(chunks, 1):
        text += chunk.text
        calls += [(call.name, call.arguments) for call in chunk.tool_calls]
        if text.strip() and token_count >= MAX_TEXT_TOKENS:
            break
    chunks.close()
    return text, calls


def is_correct(case: Case, text: str, calls: list[tuple[str, Any]]) -> bool:
    if case.expected_call is not None:
        name, arguments = case.expected_call
        return [(name, normalize_value(arguments))] == [(call[0], normalize_value(call[1])) for call in calls]
    if text == UNKNOWN_TOOL_TEXT:
        return case.category == "no tool fits"
    is_plain_text = bool(text.strip()) and not any(syntax in text for syntax in ("{", "<tool_call"))
    return not calls and is_plain_text and case.expected_text in text.casefold()


def measure_split(model: edgeinfer.Model, suites: list[Suite], verbose: bool) -> list[str]:
    """Returns "correct/total" for each category, and then for all."""
    correct: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for tools, cases in suites:
        for case in cases:
            text, calls = run_case(model, tools, case)
            passed = is_correct(case, text, calls)
            correct[case.category] += passed
            total[case.category] += 1
            if verbose:
                print("pass" if passed else "FAIL", repr(case.messages[0]["content"]), repr(text), calls, flush=True)
    return [*(f"{correct[name]}/{total[name]}" for name in CATEGORIES), f"{correct.total()}/{total.total()}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--split", choices=SPLITS, help="default: both")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--verbose", action="store_true", help="print every completion")
    arguments = parser.parse_args()

    print("| Model | Split |", " | ".join(CATEGORIES), "| all |")
    print("| --- " * (len(CATEGORIES) + 3) + "|")
    for source in arguments.models:
        with edgeinfer.load(source, threads=arguments.threads) as model:
            for split in [arguments.split] if arguments.split else SPLITS:
                scores = measure_split(model, SPLITS[split], arguments.verbose)
                print(f"| {source} | {split} |", " | ".join(scores), "|", flush=True)


if __name__ == "__main__":
    main()
