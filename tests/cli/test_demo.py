import re

from priorwise.cli import demo


def test_the_demo_repairs_trains_and_doubts_what_it_never_saw(capsys):
    demo.run()
    shown = capsys.readouterr().out
    assert "not-bayesian" in shown
    assert "The repair is bayesian" in shown

    def last_figure(label):
        return float(re.search(rf"^ +{label} .*?([\d.]+)$", shown, re.MULTILINE)[1])

    assert last_figure("accuracy") > 0.95
    assert last_figure("the unseen digit") > 5 * last_figure("held-out digits")
