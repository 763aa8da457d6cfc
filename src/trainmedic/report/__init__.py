"""A report as text for a terminal, as JSON, and as HTML or Markdown to share."""

import msgspec


def to_json(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record), indent=2) + b"\n"
