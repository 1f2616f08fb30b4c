from itertools import count

from modcap.utils import console


def test_a_log_file_gets_a_line_now_and_then_with_the_rate_and_the_time_left(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(console._console, "get_time", lambda: now)
    for _ in console.track_batches([range(8)] * 9, "Features"):
        now += 10
    assert capsys.readouterr().err.splitlines() == [
        "Features: 24 of 72, at 48.0 a minute, 0:01:00 left",
        "Features: 48 of 72, at 48.0 a minute, 0:00:30 left",
        "Features: 72 of 72, at 48.0 a minute, 0:00:00 left",
    ]

    for number in console.track(count(), "Tiles"):
        now += 0.5
        if number == 60:
            break
    assert capsys.readouterr().err == "Tiles: 60, at 2.0 a second\n"
