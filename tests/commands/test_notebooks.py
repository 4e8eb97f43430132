"""Going on from an agent in memory, its history, and a real Jupyter kernel."""

import pickle
import signal
from pathlib import Path

import nbformat
import pandas
import pytest
import trading
from helpers import WALK, checkpoint_steps, rows, tiny, weights
from nbclient import NotebookClient

import canter

pytestmark = pytest.mark.slow

FILE = Path(trading.__file__)
EVALUATED = {"evaluation": {"every": 128}}


def timeless(agent):
    clocks = ("time/", "seconds")
    return [{k: x for k, x in row.items() if not k.startswith(clocks)} for row in agent.history]


@pytest.mark.parametrize(
    ("target", "kind"),
    [(WALK, "ppo"), (WALK, "sac"), (f"{FILE}:JaxMarket", "ppo"), (f"{FILE}:Traders", "ppo")],
)
def test_an_agent_in_memory_goes_on_exactly_and_as_often_as_wanted(
    target, kind, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arguments = {"steps": 512, "settings": tiny(kind, **EVALUATED), "progress": False}
    unbroken = canter.train(target, **arguments)
    stopped = canter.train(target, **arguments, callback=lambda report: report.step < 256)
    assert stopped.history[-1]["step"] == 256
    for _ in range(2):
        resumed = canter.resume(stopped, progress=False)
        assert (weights(resumed), timeless(resumed)) == (weights(unbroken), timeless(unbroken))
    assert not list(tmp_path.iterdir())


def test_every_behaviour_of_a_scene_goes_on():
    apart = {"agents": {"ann": {"behaviour": "first"}, "bob": {"behaviour": "second"}}}
    agent, seen = canter.train(f"{FILE}:Traders", steps=256, settings=tiny(env=apart)), []
    canter.resume(agent, steps=384, callback=lambda x: seen.append((x.behaviour, x.step)))
    assert sorted(seen) == [("first", 384), ("second", 384)]


def test_changed_settings_apply_and_objects_are_remembered():
    def make(year):
        return trading.Market(2000 + year.count)

    year = Year(1)
    agent = canter.train(make, steps=256, settings=tiny(env={"kwargs": {"year": year}}))
    again = canter.resume(agent, steps=384)
    changes = {"learner.learning_rate": 0.002, "env.kwargs.year": Year(2)}
    changed = canter.resume(again, steps=512, settings=changes)
    table = pandas.DataFrame(changed.history).set_index("step")
    assert table["info/year"].to_dict() == {128: 2001, 256: 2001, 384: 2001, 512: 2002}
    assert table["policy/learning_rate"][512] == pytest.approx(0.002)
    with pytest.raises(canter.UsageError, match=r"network\.hidden: this cannot change on resume"):
        canter.resume(changed, steps=640, settings={"network.hidden": [8]})


class Year:
    def __init__(self, count):
        self.count = count


def test_an_agent_with_a_folder_goes_on_there_unless_the_folder_has_changed(tmp_path):
    agent = canter.train(WALK, steps=128, out=tmp_path, settings=tiny())
    further = canter.resume(agent, steps=256)
    assert checkpoint_steps(tmp_path)[-1] == 256
    assert further.history == rows(tmp_path) == canter.load(tmp_path).history != agent.history
    with pytest.raises(canter.UsageError, match="has changed since this agent was returned"):
        canter.resume(agent, steps=384)
    copy = pickle.loads(pickle.dumps(further))
    assert copy.history == further.history
    for bare in (copy, canter.load(tmp_path)):
        with pytest.raises(canter.UsageError, match="its run's folder"):
            canter.resume(bare, steps=384)


def interrupt_at_256(report):
    if report.step == 256:
        signal.raise_signal(signal.SIGINT)


def test_in_a_script_ctrl_c_stays_an_exception_that_holds_the_agent():
    with pytest.raises(KeyboardInterrupt) as raised:
        canter.train(WALK, steps=512, settings=tiny(), callback=interrupt_at_256)
    assert raised.value.agent.provenance.step == 256
    resumed, unbroken = (
        canter.resume(raised.value.agent),
        canter.train(WALK, None, 512, settings=tiny()),
    )
    assert (weights(resumed), timeless(resumed)) == (weights(unbroken), timeless(unbroken))


def test_a_real_kernel_shows_progress_takes_an_interrupt_and_draws_the_report(tmp_path):
    settings = tiny(env={"workers": 2}, **EVALUATED)
    cells = [
        FILE.read_text().partition("class JaxMarket")[0],
        f"""
import canter, pandas
def tell(report):
    if report.step == 256:
        print("interrupt me", flush=True)
agent = canter.train(Market, steps="100M", settings={settings}, callback=tell)
""",
        """
step = agent.provenance.step
agent = canter.resume(agent, steps=step + 256, settings={"learner.learning_rate": 0.002})
table = pandas.DataFrame(agent.history)
print(256 <= step, table.step.iloc[-1] - step, table["eval/info/year"].iloc[-1])
""",
        "canter.make_report(agent)",
    ]

    class Interrupting(NotebookClient):
        def process_message(self, message, *arguments):
            if "interrupt me" in message["content"].get("text", ""):
                self.km.provisioner.process.send_signal(signal.SIGINT)
            return super().process_message(message, *arguments)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(x) for x in cells])
    Interrupting(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    _, trained, resumed, report = (cell.outputs for cell in notebook.cells)

    def text(outputs):
        return "".join(x.get("text", "") for x in outputs)

    assert "Interrupted. This is the agent so far" in text(trained)
    assert "True 256 2024.0" in text(resumed) and "steps  " not in text(resumed)
    (bar,) = [x.data for x in resumed if x.output_type == "display_data"]
    assert "<progress" in bar["text/html"] and "0:00:00 left" in bar["text/plain"]
    (page,) = [x.data["text/html"] for x in report if x.output_type == "execute_result"]
    assert page.startswith("<iframe") and "eval/info/sales" in page
    assert not list(tmp_path.iterdir())
