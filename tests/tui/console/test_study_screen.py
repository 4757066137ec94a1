from pilot_helpers import get_screen_text, open_console, start_session, submit_dialog, wait_for_text
from study_builders import write_study
from textual.widgets import Static


async def test_a_study_is_run_opened_and_exported(tmp_path, study_models):
    study = write_study(tmp_path, study_models, sizes=[4, 8], least_steps=2)
    async with open_console(size=(80, 24)) as pilot:
        await pilot.press("s")
        await wait_for_text(pilot, "model-labelled")
        assert "bitfit distilbert" in get_screen_text(pilot)
        await pilot.press("enter", "x", "d")
        await submit_dialog(pilot, "n", tmp_path / "missing.toml")
        assert "Cannot read" in next(iter(pilot.app._notifications)).message
        pilot.app.clear_notifications()
        await submit_dialog(pilot, "n", study)
        await start_session(pilot)
        await wait_for_text(pilot, "Finished all 4 cells")
        await pilot.press("down", "right", "right")
        await wait_for_text(pilot, "plausibility: shapley")
        assert "size 4, 8" in get_screen_text(pilot)
        assert get_screen_text(pilot).count("●") == 4
        await pilot.press("enter")
        await wait_for_text(pilot, "size 8 · seed 0 · shapley")
        text = pilot.app.screen.query_one("#examples", Static).content
        underlined = [s for s in text.spans if getattr(s.style, "underline", False)]
        assert {text.plain[span.start : span.end] for span in underlined} == {"the", "in"}
        await pilot.press("x", "s", "full_stop", "escape", "d")
        await wait_for_text(pilot, "prompt-based - fine-tuned")
        await submit_dialog(pilot, "x", tmp_path / "figures.csv")
        await wait_for_text(pilot, "Wrote")
    assert len((tmp_path / "figures.csv").read_text().splitlines()) == 1 + 4 * 4
