"""Finds the reasons to distrust a run's figures."""

from kvrelay.bench.results import Run

# A burst of a few hundred requests takes a healthy client a good part of this to send.
SEND_LAG_LIMIT_MS = 250.0
LOOP_LAG_LIMIT_MS = 20.0
LENGTH_TOLERANCE = 0.1


def find_warnings(run: Run) -> list[str]:
    return [*_about_the_client(run), *_about_the_tokens(run)]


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


def _about_the_tokens(run: Run) -> list[str]:
    warnings = []
    done = [record for record in run.requests if record.status == "completed"]
    if short := sum(record.output_tokens < record.asked_output_tokens for record in done):
        warnings.append(
            f"{short} answers were shorter than asked for: the server does not honour "
            "ignore_eos, or its context ran out."
        )
    if any(record.counted == "none" for record in done):
        warnings.append("The server reports no token counts, so each chunk counts as one token.")
    asked, counted = sum(r.asked_input_tokens for r in done), sum(r.input_tokens for r in done)
    if abs(counted - asked) > LENGTH_TOLERANCE * asked:
        warnings.append(
            f"The server counted {counted:,} prompt tokens where {asked:,} were planned. A chat "
            "template adds some, and text has exact lengths only with --tokenizer."
        )
    return warnings
