"""`trainmedic settings`, which shows each setting that is in force and where it comes from."""

import argparse

import msgspec

from trainmedic.commands import output, setting_files
from trainmedic.commands.parsing import Option, Parser
from trainmedic.commands.setting_sources import KEYS, Setting

SUMMARY = "show the settings that apply in this folder, and where each comes from"
EPILOG = """\
examples:
  trainmedic settings
  trainmedic settings --json

Each option of `run` is a key, as in stall-timeout = "10m". A flag wins over these,
and each of these over those below it:
  a variable, such as TRAINMEDIC_STALL_TIMEOUT
  [tool.trainmedic] in the nearest pyproject.toml that has that table
  ~/.config/trainmedic/settings.toml
  /etc/trainmedic/settings.toml, or the file that TRAINMEDIC_SETTINGS names
With TRAINMEDIC_SETTINGS=off no file is read."""

HIDDEN = "(hidden)"


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print them as JSON")


def execute(parsed: argparse.Namespace) -> int:
    found = {
        key: {"value": _shown_value(option, setting), "origin": output.printable(setting.origin)}
        for key, option in KEYS.items()
        if (setting := parsed.settings.find(option))
    }
    files = [output.printable(str(file.path)) for file in parsed.settings.files]
    if parsed.json:
        document = msgspec.json.encode({"settings": found, "files": files})
        output.write(msgspec.json.format(document) + b"\n")
    else:
        output.write(_render(found, files))
    return 0


def _shown_value(option: Option, setting: Setting) -> str:
    is_set = setting.text or setting.origin.startswith("TRAINMEDIC_")
    if option.is_secret and is_set and setting.text != "off":
        return HIDDEN
    return output.printable(setting.text)


def _render(found: dict[str, dict[str, str]], files: list[str]) -> str:
    if not found:
        read = f"Files read: {', '.join(files)}" if files else "No file of settings was read"
        where = f"[tool.trainmedic] of pyproject.toml, or in {setting_files.user_file()}"
        return f"Every option has its default. {read}.\nSettings go in {output.printable(where)}.\n"
    rows = [("setting", "value", "from")]
    rows += [(key, row["value"] or "(default)", row["origin"]) for key, row in found.items()]
    key_width, value_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "".join(
        f"{key:{key_width}}  {value:{value_width}}  {origin}\n" for key, value, origin in rows
    )
