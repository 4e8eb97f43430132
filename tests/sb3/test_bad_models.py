"""Files that cannot be imported get a message, and nothing in any file is run."""

import base64
import contextlib
import io
import json
import pickle
import re
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_files import (
    PUSH,
    VECTOR,
    Spaces,
    dumps,
    instance,
    layer,
    model_members,
    moments,
    normalizer_file,
    serialized,
    tensor,
    unzipped,
    weights_of,
    write_model,
    zipped,
)

import canter
from canter.core.tensors import to_tensors
from canter.sb3.pickles import read_pickle

PPO = weights_of("PPO")
MEMBERS = model_members("PPO", PPO)
STATISTICS = normalizer_file(moments([1, 2, 3], [1, 1, 1]))
MOST_BYTES = 20 * 2**20


def model(algorithm="PPO", weights=PPO, *arguments, **data):
    return zipped(model_members(algorithm, weights, *arguments, **data))


def with_tensors(saved):
    members = {"archive/data.pkl": dumps(saved, 2), "archive/data/0": bytes(4000)}
    return zipped(MEMBERS | {"policy.pth": zipped(members)})


def space(kind, **state):
    return instance(f"gym.spaces.{kind}", **state)


@contextlib.contextmanager
def within_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()


BAD_MODELS = {
    "cut short": lambda: model()[:-40],
    "no zip archive": lambda: b"",
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "no member 'policy.pth'": lambda: zipped({"data": MEMBERS["data"]}),
    "only PyTorch's weights": lambda: MEMBERS["policy.pth"],
    "Stable Baselines 2": lambda: zipped({"data": b"{}", "parameters": b""}),
    "would unpack to 40 MB": lambda: zipped({"data": bytes(40 << 20)}, zipfile.ZIP_DEFLATED),
    "another method": lambda: zipped(MEMBERS, zipfile.ZIP_BZIP2),
    "recursion": lambda: zipped({"data": b"[" * 100_000}),
    "custom features extractor, <class 'my.Net'>.*clone": lambda: model(
        policy_kwargs={"features_extractor_class": "<class 'my.Net'>"}
    ),
    "'mlp_extractor.lstm.weight', which is from a custom": lambda: model(
        "PPO", PPO | layer("mlp_extractor.lstm", 2, 2)
    ),
    "policy from 'sb3_contrib.tqc.policies'": lambda: model(
        policy_class={"__module__": "sb3_contrib.tqc.policies"}
    ),
    "activation <class 'Mish'>": lambda: model(policy_kwargs={"activation_fn": "<class 'Mish'>"}),
    "NaN or infinity": lambda: model("PPO", PPO | {"value_net.bias": [np.nan]}),
    "too few inputs": lambda: model("PPO", PPO, space("Discrete", n=10**6)),
    "too many inputs": lambda: model("PPO", PPO, spaces.Discrete(2)),
    "impossible size": lambda: model("PPO", PPO, space("MultiBinary", n=(2**16, 2**16))),
    "does not start at 0": lambda: model("PPO", PPO, spaces.Discrete(3, start=1)),
    "other than numbers": lambda: model("PPO", PPO, space("Box", low=np.array([None]), high=0)),
    "larger than its storage": lambda: with_tensors({"x": tensor("0", (2**30, 2**30), (0, 0))}),
    "buffer": lambda: with_tensors({"x": tensor("0", (10,), (1000,))}),
    "far more values": lambda: with_tensors(
        dict.fromkeys(map(str, range(999)), tensor("0", (1000,), (1,)))
    ),
    "setting that Canter refuses.*gamma": lambda: model(gamma=7),
    "under VecNormalize.*normalizer='FILE.pkl'": lambda: model(_last_original_obs=serialized(0)),
    "under VecNormalize": lambda: model(
        "SAC",
        weights_of("SAC"),
        _last_obs=serialized(np.float32([[0, -8, 0]])),
        _last_original_obs=serialized(np.float32([[0, -2, 0]])),
    ),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model_is_refused_with_its_cause(message, tmp_path):
    (file := tmp_path / "model.zip").write_bytes(BAD_MODELS[message]())
    import_sb3 = canter.import_sb3
    with within_memory(), pytest.raises(canter.UsageError, match=message):
        import_sb3(file, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        (r"(?s)observation space.*\[3\].*\[4\].*wrappers", {"env": Spaces(spaces.Box(0, 1, (4,)))}),
        ("another observation space", {"env": Spaces(spaces.Dict(x=VECTOR))}),
        ("another action space", {"env": Spaces(VECTOR, spaces.Box(-2, 5, PUSH.shape))}),
        ("not belong.*shape", {"normalizer": normalizer_file(moments([1, 2], [1, 1]))}),
        ("not belong.*no entry x", {"normalizer": normalizer_file({"x": moments([1], [1])})}),
        ("another kind of object", {"normalizer": pickle.dumps({})}),
        ("normalizer.pkl is damaged", {"normalizer": STATISTICS[:-9]}),
        (r"only env\.\* can be set", {"settings": {"learner.batch": 8}}),
    ],
)
def test_an_environment_or_a_normaliser_that_does_not_fit(message, arguments, tmp_path):
    if "normalizer" in arguments:
        (file := tmp_path / "normalizer.pkl").write_bytes(arguments["normalizer"])
        arguments = {"normalizer": file}
    with pytest.raises(canter.UsageError, match=message):
        canter.import_sb3(write_model(tmp_path / "model.zip"), **arguments)


def test_a_masked_model_needs_an_environment_with_masks(tmp_path):
    file = write_model(tmp_path / "model.zip", "MaskablePPO", PPO, VECTOR, spaces.Discrete(2))
    with pytest.raises(canter.UsageError, match="gives none"):
        canter.import_sb3(file, env=Spaces(VECTOR, spaces.Discrete(2)))


def test_the_normaliser_may_be_declared_absent_or_lie_where_the_zoo_keeps_it(tmp_path):
    file = write_model(tmp_path / "model.zip", _last_original_obs=serialized(0))
    assert not canter.import_sb3(file, normalizer="none").policy.preprocessor.moments
    (tmp_path / "model").mkdir()
    (tmp_path / "model/vecnormalize.pkl").write_bytes(STATISTICS)
    assert canter.import_sb3(file).policy.preprocessor.moments["observation"].mean[2] == 3


def test_an_archive_that_was_unpacked_and_packed_again_is_read(tmp_path):
    members = {f"model/{name}": content for name, content in MEMBERS.items()}
    (tmp_path / "model.zip").write_bytes(zipped(members, zipfile.ZIP_DEFLATED))
    assert canter.import_sb3(tmp_path / "model").provenance.step == 4321


def test_other_commands_name_the_import_and_a_run_is_kept(cli, tmp_path):
    write_model(tmp_path / "m.zip")
    commands = "eval m.zip", "export m.zip --out m.onnx", "train Pendulum-v1 --from m.zip"
    for result in (cli(*command.split()) for command in commands):
        assert result.code == 2 and re.search(r"canter import \S*m.zip --env ID", result.err)
    with pytest.raises(canter.UsageError, match=r"canter\.import_sb3"):
        canter.load("m.zip")
    assert cli("import", "m.zip", "--out", "run").code == 0
    assert "already holds a run" in cli("import", "m.zip", "--out", "run").err
    (tmp_path / "m.zip").write_bytes(b"PK")
    assert cli("import", "m.zip", "--out", "run", "--force").code == 2
    assert canter.load("run").provenance.step == 4321


def test_a_pickled_call_is_not_made(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "normalizer.pkl").write_bytes(normalizer_file(moments([0] * 3, [1] * 3), x=Touch()))
    file = write_model(tmp_path / "model.zip", action_noise=None, learning_rate=serialized(Touch()))
    canter.import_sb3(file, normalizer=tmp_path / "normalizer.pkl")
    assert not (tmp_path / "touched").exists()


def test_a_key_that_would_take_for_ever_to_hash_is_dropped():
    doubled = b"q\x00h\x00\x86" * 200  # A tuple of two of the previous tuple, 200 times over.
    assert read_pickle(io.BytesIO(b"\x80\x02})" + doubled + b"Ns.")) == {}


DICT = spaces.Dict(z=VECTOR, k=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2))
INTACT = model_members("PPO", weights_of("PPO", inputs=10), DICT)
EDITS = st.lists(
    st.tuples(
        st.integers(0, 10**6),
        st.integers(0, 3),
        st.binary(max_size=3)
        | st.sampled_from([b"\xff\xff\xff\x7f", b"cthis\ns\n", b"cthis\ns\n)R"]),
    ),
    min_size=1,
    max_size=2,
)


def edited(content, edits):
    for place, length, new in edits:
        place = place * 7919 % (len(content) + 1)  # Hypothesis favours small numbers.
        content = content[:place] + new + content[place + (length or len(new)) :]
    return content


def altered(part, edits):
    """A model and a normaliser, with `edits` in one part. Other checksums are kept right."""
    members, statistics = dict(INTACT), normalizer_file({"z": moments([1, 2, 3], [1, 1, 1])})
    if part == "archive":
        return edited(zipped(members), edits), statistics
    if part == "normalizer":
        statistics = edited(statistics, edits)
    elif part == "data.pkl":
        inner = unzipped(members["policy.pth"])
        inner["archive/data.pkl"] = edited(inner["archive/data.pkl"], edits)
        members["policy.pth"] = zipped(inner)
    elif part in members:
        members[part] = edited(members[part], edits)
    else:
        data = json.loads(members["data"])
        content = edited(base64.b64decode(data[part][":serialized:"]), edits)
        data[part][":serialized:"] = base64.b64encode(content).decode()
        members["data"] = json.dumps(data)
    return zipped(members), statistics


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [
        "archive",
        "data",
        "policy.pth",
        "data.pkl",
        "observation_space",
        "action_space",
        "normalizer",
    ],
)
def test_an_altered_file_gives_an_error_or_a_valid_agent(part, tmp_path):
    file, normalizer = tmp_path / "model.zip", tmp_path / "normalizer.pkl"

    def imported(edits):
        for path, content in zip((file, normalizer), altered(part, edits), strict=True):
            path.write_bytes(content)
        with contextlib.suppress(canter.UsageError):
            return canter.import_sb3(file, normalizer=normalizer, progress=False)

    @settings(max_examples=25)
    @given(EDITS)
    def check(edits):
        with within_memory():
            agent = imported(edits)
        assert not {"this", "torch", "stable_baselines3"} & sys.modules.keys()
        if agent:
            assert all(np.isfinite(x).all() for x in to_tensors(agent.policy).values())

    assert imported([])
    check()
