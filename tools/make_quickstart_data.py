"""Writes configs/quickstart/: made-up requests, each answered with a calendar entry."""

import json
import random
from pathlib import Path

EVENTS = [
    "dentist appointment", "team meeting", "piano lesson", "haircut", "yoga class", "budget review", "school pickup",
    "car service", "book club", "job interview", "vet visit", "eye test", "football practice", "code review",
    "boiler repair", "pottery class", "blood donation", "choir rehearsal", "flat viewing", "swimming lesson",
]  # fmt: skip
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
LENGTHS = {"a quarter of an hour": 15, "half an hour": 30, "45 minutes": 45, "an hour": 60, "two hours": 120}
REQUESTS = [
    "Put the {event} in for {day} at {time}. It takes {length}.",
    "I have the {event} on {day}, {time}, for {length}.",
    "Block {length} on {day} at {time} for the {event}.",
    "Can you note the {event}? {day} at {time}, about {length}.",
    "{day}, {time}: {event}, {length}.",
    "Remind me that the {event} starts at {time} on {day} and lasts {length}.",
]


def make_chat(chance: random.Random) -> str:
    event, day, length = chance.choice(EVENTS), chance.choice(DAYS), chance.choice(list(LENGTHS))
    hour, minute = chance.randrange(7, 21), chance.choice([0, 0, 15, 30, 45])
    spoken = f"{(hour - 1) % 12 + 1}{f':{minute}' if minute else ''} {'am' if hour < 12 else 'pm'}"
    request = chance.choice(REQUESTS).format(event=event, day=day, time=spoken, length=length)
    entry = f"{day[:3].upper()} {hour:02}:{minute:02} | {LENGTHS[length]} min | {event.capitalize()}"
    return json.dumps({"messages": [{"role": "user", "content": request}, {"role": "assistant", "content": entry}]})


def main() -> None:
    chance = random.Random(0)
    chats = list(dict.fromkeys(make_chat(chance) for _ in range(500)))
    folder = Path(__file__).parent.parent / "configs/quickstart"
    (folder / "eval.jsonl").write_text("\n".join(chats[:32]) + "\n")
    (folder / "train.jsonl").write_text("\n".join(chats[32:392]) + "\n")


if __name__ == "__main__":
    main()
