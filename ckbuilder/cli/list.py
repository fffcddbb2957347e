"""`ckbuilder list`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from ckbuilder.bench.layer import resolve
from ckbuilder.bench.rows import job_of
from ckbuilder.bench.suite import build_all
from ckbuilder.builder import ConvolutionBuilder
from ckbuilder.cli import options
from ckbuilder.cli.output import say, show_json
from ckbuilder.errors import CkBuilderError
from ckbuilder.problem import Entry
from ckbuilder.problem.spelling import printable


def list_kernels(
    source: options.Source,
    variation: options.Variation,
    target: options.TargetName = None,
    as_json: options.AsJson = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show every candidate; compile the choice and show its resources.")
    ] = False,
) -> None:
    """Show each problem's kernels, and why others were not chosen."""
    resolved = resolve(target)
    entries = variation.read(source)
    listings = [_listing(entry, target) for entry in entries]
    for listing, instance in zip(listings, build_all(entries, target) if verbose else (), strict=False):
        if isinstance(instance, str):
            listing["failure"] = instance
        else:
            listing["resources"] = [asdict(resources) for resources in instance.resources]
    if as_json:
        show_json(target=resolved.name, problems=listings)
    else:
        say(f"target: {resolved.name}" + "; estimates are for the GPU that it models" * resolved.on_host)
        for entry, listing in zip(entries, listings, strict=True):
            _show(entry, listing, verbose)
    raise typer.Exit(int(any(listing["failure"] for listing in listings)))


def _listing(entry: Entry, target: str | None) -> dict[str, Any]:
    problem = entry.problem.model_dump(mode="json", exclude_none=True)
    listing: dict[str, Any] = {"name": entry.name, "count": entry.count, "problem": problem, "failure": ""}
    listing |= {"kernels": [], "candidates": []}
    try:
        builder = ConvolutionBuilder(entry.problem, target)
        listing["candidates"] = [
            {"family": each.family, "name": each.name, "cost": each.cost, "refusal": each.refusal}
            for each in builder.candidates()
        ]
        listing["kernels"] = list(builder.kernel_names())
    except CkBuilderError as error:
        listing["failure"] = str(error)
    return listing


def _show(entry: Entry, listing: dict[str, Any], verbose: bool) -> None:
    problem = entry.problem
    say(f"\n{printable(entry.name)}: {job_of(problem)}, {problem.layout}, {problem.dtype}, count {entry.count}", "bold")
    if listing["failure"]:
        say(f"  failed    {listing['failure']}", "red")
    if not listing["kernels"]:
        return
    usable = [each for each in listing["candidates"] if each["refusal"] is None]
    estimate = "" if not usable or usable[0]["cost"] is None else f", estimated {usable[0]['cost']:.1f} us"
    say(f"  chosen    {' then '.join(listing['kernels'])}: first of {len(usable)} that fit{estimate}", "green")
    for resources in listing.get("resources", ()):
        figures = (f"{name.replace('_', ' ')} {value}" for name, value in resources.items() if value is not None)
        say(f"  resources {', '.join(figures) or 'none reported'}")
    shown = {each["family"] for each in usable[:1]}
    for each in listing["candidates"]:  # They are ranked, so a family's first is its best.
        if each is usable[0] or (each["family"] in shown and not verbose):
            continue
        shown.add(each["family"])
        if each["refusal"] is not None:
            say(f"  refused   {each['name']}: {each['refusal']}", "dim")
        else:
            say(f"  also fits {each['name']}" + ("" if each["cost"] is None else f": estimated {each['cost']:.1f} us"))
