"""`statelab list`: the studies, or one study's arms and settings."""

from collections.abc import Iterator
from typing import Any

import click

from statelab.launch.planning.request import PRESETS
from statelab.launch.studies import find_study, studies
from statelab.launch.terminal import print_table, stdout


@click.command("list")
@click.argument("name", required=False, metavar="[STUDY]")
@click.option("--preset", default="cpu", type=click.Choice(PRESETS), help="Whose defaults.")
def listing(name: str | None, preset: str) -> None:
    """Name the built-in studies, or show the arms and settings of STUDY."""
    if name is None:
        print_table(["Study", "What it asks"], studies().items())
        return
    from statelab.launch.study import config_for, preset_settings

    study = find_study(name)
    settings = preset_settings(study, preset)
    config = config_for(study, preset, settings)
    stdout.print(f"{study.title or study.name}\n\n{study.question}\n".replace("\n\n\n", "\n"))
    arms = {cell.arm: cell for cell in study.cells(config)}
    print_table(
        ["Arm", "Seeds", "What it is"],
        [
            (arm + " (optional)" * c.optional, len(c.seeds), study.arm_meanings.get(arm, ""))
            for arm, c in arms.items()
        ],
    )
    stdout.print()
    print_table(["Setting", f"Default ({preset})", "Limits", "Meaning"], _rows(study, preset))


def _rows(study: Any, preset: str) -> Iterator[list[str]]:
    from statelab.launch.settings import Setting
    from statelab.launch.study import config_for, preset_settings
    from statelab.launch.training import precision

    settings = preset_settings(study, preset)
    config, described = (
        config_for(study, preset, settings),
        precision.DESCRIBED | study.settings_help,
    )
    for key, default in sorted(settings.items()):
        setting = described.get(key, Setting(""))
        limits = setting.limits(config)
        meaning = setting.meaning + (f"; it needs {setting.needs[0]}" if setting.needs else "")
        meaning += "; its default follows other settings" * (key in study.derived(preset))
        yield [key, str(default), "{:,} to {:,}".format(*limits) if limits else "", meaning]
