"""A report as text for a terminal, as JSON, and as HTML or Markdown to share."""

import msgspec

from trainmedic.evidence import Report


def to_json(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report), indent=2) + b"\n"
