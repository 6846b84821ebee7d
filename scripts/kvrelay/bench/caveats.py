"""Finds the reasons to distrust a run's figures, or a comparison of two servers."""

from kvrelay.bench.results import Run

# A burst of a few hundred requests takes a healthy client a good part of this to send.
SEND_LAG_LIMIT_MS = 250.0
LOOP_LAG_LIMIT_MS = 20.0
LENGTH_TOLERANCE = 0.1
_ENTRIES_SHOWN = 5
_SAMPLING_FIELDS = ("seed", "top_p", "top_k", "min_p")


def find_warnings(run: Run) -> list[str]:
    about_the_load = _about_real_prompts if run.has_real_prompts else _about_planned_lengths
    return [
        *_about_the_client(run),
        *_about_the_answers(run),
        *about_the_load(run),
        *_about_drafts(run),
    ]


def compare_sides(sides: dict[str, list[Run]]) -> list[str]:
    """What differed between two servers, by their names, other than their speed."""
    (a, runs_a), (b, runs_b) = sides.items()
    warnings = []
    drafting = [name for name, runs in sides.items() if any(map(_may_have_drafted, runs))]
    if len(drafting) == 1:
        warnings.append(
            f"Only {drafting[0]} drafted tokens; {b if drafting == [a] else a} reported none. The "
            "ratios include the effect of speculation. To compare two engines, turn it off or on "
            "in both."
        )
    if runs_a[0].has_real_prompts and _total(runs_a, "completed") and _total(runs_b, "completed"):
        warnings += _about_unequal_work(sides)
    return warnings


def _about_unequal_work(sides: dict[str, list[Run]]) -> list[str]:
    (a, runs_a), (b, runs_b) = sides.items()
    warnings = []
    taken = [set(runs[0].server.get("extras", ())) for runs in (runs_a, runs_b)]
    uneven = [field for field in _SAMPLING_FIELDS if (field in taken[0]) != (field in taken[1])]
    if uneven and runs_a[0].settings.get("temperature"):
        warnings.append(
            f"Only one server takes {', '.join(uneven)}, so the two may sample differently."
        )
    cached = [_total(r, "cached_tokens") / (_total(r, "input_tokens") or 1) for r in sides.values()]
    if abs(cached[0] - cached[1]) > LENGTH_TOLERANCE:
        warnings.append(
            f"{a} reported {cached[0]:.0%} of its prompt tokens as cached and {b} {cached[1]:.0%}, "
            "which shows in TTFT and throughput."
        )
    lengths = [
        _total(runs, "output_tokens") / _total(runs, "completed") for runs in (runs_a, runs_b)
    ]
    if abs(lengths[0] - lengths[1]) > LENGTH_TOLERANCE * max(lengths):
        warnings.append(
            f"{a}'s answers averaged {lengths[0]:,.0f} tokens and {b}'s {lengths[1]:,.0f}, so the "
            "two did not do the same work."
        )
    return warnings


def _total(runs: list[Run], figure: str) -> int:
    return sum(getattr(run, figure) for run in runs)


def _may_have_drafted(run: Run) -> bool:
    return run.drafted or (run.drafting is None and bool(run.speculative_methods))


def _about_the_client(run: Run) -> list[str]:
    warnings = []
    if run.send_lag_ms and run.send_lag_ms.p99 > SEND_LAG_LIMIT_MS:
        warnings.append(
            f"The client fell behind: it sent requests up to {run.send_lag_ms.max:,.0f} ms late, "
            "so the server had less load than was asked for."
        )
    if run.loop_lag_ms and run.loop_lag_ms.p99 > LOOP_LAG_LIMIT_MS:
        warnings.append(
            f"The client fell behind: it was busy or without a core for up to "
            f"{run.loop_lag_ms.max:,.0f} ms at a time, which the gaps include."
        )
    held_s = [record.held_s for record in run.requests if record.held_s]
    if held_s and run.offered_rate is not None:
        warnings.append(
            f"--max-concurrency held back {len(held_s)} requests, by up to {max(held_s):.2f} s. "
            "TTFT leaves that wait out."
        )
    return warnings


def _about_the_answers(run: Run) -> list[str]:
    warnings = []
    done = [record for record in run.requests if record.status == "completed"]
    short = sum(record.output_tokens < record.asked_output_tokens for record in done)
    if short and _forces_lengths(run):
        warnings.append(
            f"{short} answers were shorter than asked for: the server does not honour "
            "ignore_eos, or its context ran out."
        )
    if any(record.counted == "none" for record in done):
        warnings.append("The server reports no token counts, so each chunk counts as one token.")
    return warnings


def _forces_lengths(run: Run) -> bool:
    return not run.has_real_prompts or "ignore_eos" in run.server.get("extras", ())


def _about_planned_lengths(run: Run) -> list[str]:
    warnings = []
    done = [record for record in run.requests if record.status == "completed"]
    asked, counted = sum(r.asked_input_tokens for r in done), sum(r.input_tokens for r in done)
    if abs(counted - asked) > LENGTH_TOLERANCE * asked:
        warnings.append(
            f"The server counted {counted:,} prompt tokens where {asked:,} were planned. A chat "
            "template adds some, and text has exact lengths only with --tokenizer."
        )
    return warnings


def _about_real_prompts(run: Run) -> list[str]:
    warnings = []
    done = [record for record in run.requests if record.status == "completed"]
    if failed := list(dict.fromkeys(r.entry or "" for r in run.requests if r.status == "failed")):
        more = f"; and {len(failed) - _ENTRIES_SHOWN} more" * (len(failed) > _ENTRIES_SHOWN)
        warnings.append(
            f"The prompts that failed are at {'; '.join(failed[:_ENTRIES_SHOWN])}{more}."
        )
    # In a run that starts cold, some request is the first to compute its prompt.
    if done and all(2 * record.cached_tokens > record.input_tokens for record in done):
        warnings.append(
            "Every prompt was mostly in the server's prefix cache already, so TTFT and throughput "
            "leave most of the prefill out."
        )
    elif not run.server.get("starts_cold"):
        warnings.append(
            "The server is not known to honour cache_salt, so prompts that it has had before may "
            "hit its prefix cache, which shortens TTFT."
        )
    empty = sum(record.output_tokens <= 1 < record.asked_output_tokens for record in done)
    if empty > LENGTH_TOLERANCE * len(done):
        is_chat = "chat" in run.server.get("path", "")
        hint = "" if is_chat else " An instruction needs the template that --endpoint chat adds."
        warnings.append(f"{empty} answers ended at their first token.{hint}")
    return warnings


def _about_drafts(run: Run) -> list[str]:
    if run.drafting is None and not run.speculative_methods:
        return []
    warnings = []
    if run.drafting is None and run.stopped is None:
        warnings.append(
            "The server speculates, but its counts of drafts in /metrics were not read."
        )
    if not run.has_real_prompts:
        warnings.append(
            "The server speculates, and random prompts say nothing about drafts: their answers "
            "loop or are noise. Use --dataset, or turn speculation off."
        )
    elif _forces_lengths(run):
        warnings.append(
            "Text that --ignore-eos forces past EOS tends to loop, which flatters drafts."
        )
    return warnings
