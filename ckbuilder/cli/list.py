"""`ckbuilder list`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from ckbuilder.backends import compile_kernels
from ckbuilder.bench.layer import resolve
from ckbuilder.bench.rows import job_of
from ckbuilder.bench.suite import in_parallel
from ckbuilder.cli import options
from ckbuilder.cli.output import say, show_json
from ckbuilder.errors import CkBuilderError
from ckbuilder.problem import Entry
from ckbuilder.problem.spelling import printable
from ckbuilder.selection import Choice, choose
from ckbuilder.selection.winners import ranked
from ckbuilder.targets import Target
from ckbuilder.tuning.declared import bind_expected, bind_usual, usual_form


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
    listings, choices = [], []
    for entry in entries:
        listing, choice = _listing(entry, resolved)
        listings.append(listing)
        choices += [(listing, choice)] if choice and verbose else []
    compiled = in_parallel(lambda choice: compile_kernels(choice.kernels, resolved), [each for _, each in choices])
    for (listing, _), codes in zip(choices, compiled, strict=True):
        if isinstance(codes, str):
            listing["failure"] = codes
        else:
            listing["resources"] = [asdict(code.resources) for code in codes]
    if as_json:
        show_json(target=resolved.name, problems=listings)
    else:
        say(f"target: {resolved.name}" + "; estimates are for the GPU that it models" * resolved.on_host)
        for entry, listing in zip(entries, listings, strict=True):
            _show(entry, listing, verbose)
    raise typer.Exit(int(any(listing["failure"] for listing in listings)))


def _listing(entry: Entry, target: Target) -> tuple[dict[str, Any], Choice | None]:
    """Experts are listed packed, as the other commands call them."""
    problem = entry.problem.model_dump(mode="json", exclude_none=True)
    listing: dict[str, Any] = {"name": entry.name, "count": entry.count, "problem": problem, "failure": ""}
    listing |= {"kernels": [], "candidates": []}
    try:
        bound = (bind_usual if usual_form(entry.problem) == "packed" else bind_expected)(entry.problem, target)
        candidates = ranked(bound.work, target)
        listing["candidates"] = [
            {"family": each.family, "name": each.name, "cost": each.cost, "refusal": each.refusal}
            for each in candidates
        ]
        choice = choose(bound, target, ranking=lambda *_: candidates)
    except CkBuilderError as error:
        return listing | {"failure": str(error)}, None
    return listing | {"kernels": choice.names}, choice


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
