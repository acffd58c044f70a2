"""A file opens for the model that it was written for, undamaged, and for no other."""

import json

import pytest
import safetensors
import safetensors.torch
import torch
from problems import fit, mlp
from torch import nn
from torch.nn import functional

import priorwise as pw
from priorwise.errors import FileError

X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, 0] + X[:, 1].abs()


class Net(nn.Module):
    def __init__(self, activation=torch.relu, finish=lambda output: output):
        super().__init__()
        self.first, self.last = nn.Linear(4, 16), nn.Linear(16, 1)
        self.activation, self.finish = activation, finish

    def forward(self, x):
        return self.finish(self.last(self.activation(self.first(x))))


class Encoder(nn.Module):
    def __init__(self, heads=2, norm_first=False):
        super().__init__()
        self.tokens, self.head = nn.Embedding(9, 8), nn.Linear(8, 1)
        self.layer = nn.TransformerEncoderLayer(
            8, heads, 8, batch_first=True, norm_first=norm_first
        )

    def forward(self, tokens):
        return self.head(self.layer(self.tokens(tokens)).mean(1))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("identity") / "posterior"
    fit(Net(), (X, Y), epochs=30, family="gaussian").save(path)
    return path


def test_no_flipped_bit_changes_what_is_loaded(saved, tmp_path):
    content, right = saved.read_bytes(), pw.load(saved, Net())
    for place in range(0, len(content), 13):
        damaged = bytearray(content)
        damaged[place] ^= 1 << place % 8
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(FileError):
            pw.load(tmp_path / "damaged", Net())
    assert right.record.rows == 60


@pytest.mark.parametrize("keeps_checksum", [True, False])
def test_an_edited_file_is_refused(saved, tmp_path, keeps_checksum):
    with safetensors.safe_open(saved, "pt") as file:
        metadata = file.metadata()
    header = json.loads(metadata["priorwise"])
    header["record"]["factor"] = 7.0
    metadata = (metadata if keeps_checksum else {}) | {"priorwise": json.dumps(header)}
    safetensors.torch.save_file(safetensors.torch.load_file(saved), tmp_path / "edited", metadata)
    with pytest.raises(FileError, match="was edited"):
        pw.load(tmp_path / "edited", Net())


@pytest.mark.parametrize(
    "other",
    [
        {"activation": torch.tanh},
        {"activation": functional.gelu},
        {"activation": lambda h: functional.leaky_relu(h, 0.1)},
        {"finish": torch.sigmoid},
        {"finish": lambda output: 1.1 * output},
        {"finish": lambda output: output.repeat(1, 2)},
        {"finish": lambda output: output[:, 5]},
    ],
)
def test_another_forward_is_refused(saved, other):
    with pytest.raises(FileError, match="another model"):
        pw.load(saved, Net(**other))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_renamed_class_opens_in_any_dtype(saved, dtype):
    found = pw.load(saved, type("Renamed", (Net,), {})().to(dtype)).predict(X, mean_weights=True)
    expected = pw.load(saved, Net()).predict(X, mean_weights=True)
    assert torch.allclose(found.mean.float(), expected.mean, atol=0.1)


def test_settings_that_change_no_shape_are_told(tmp_path):
    torch.manual_seed(0)
    data = {"tokens": torch.randint(9, (60, 5)), "y": Y}
    fit(Encoder(), data, epochs=3, family="gaussian").save(path := tmp_path / "posterior")
    for dtype in torch.float64, torch.bfloat16:
        pw.load(path, Encoder().to(dtype))
    for other in Encoder(heads=4), Encoder(norm_first=True):
        with pytest.raises(FileError, match="another model"):
            pw.load(path, other)


def test_a_model_that_answers_at_random_is_told_by_its_layers(tmp_path):
    def model():
        return nn.Sequential(Net(lambda hidden: functional.dropout(hidden, 0.5)))

    fit(model(), (X, Y), epochs=1, family="gaussian").save(path := tmp_path / "posterior")
    pw.load(path, model().append(nn.Dropout()))
    with pytest.raises(FileError, match="only this model has the Sigmoid"):
        pw.load(path, model().append(nn.Sigmoid()))


def test_saving_and_loading_draw_no_random_numbers(saved, tmp_path):
    model = Net()
    before = torch.get_rng_state()
    pw.load(saved, model).save(tmp_path / "again")
    assert torch.equal(torch.get_rng_state(), before)


BUFFERS = {
    "coo": lambda matrix: matrix.to_sparse(),
    "csr": lambda matrix: matrix.to_sparse_csr(),
    "complex64": lambda matrix: matrix * 1j,
    "complex128": lambda matrix: (matrix.double() * 1j).conj(),
    "sparse complex": lambda matrix: (matrix * 1j).to_sparse(),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("kind", BUFFERS)
def test_sparse_and_complex_buffers_are_saved(tmp_path, kind, members):
    class Mixed(nn.Module):
        def __init__(self, matrix):
            super().__init__()
            self.rest = mlp(4, 8, 1)
            self.register_buffer("matrix", BUFFERS[kind](matrix))

        def forward(self, x):
            return self.rest(x @ self.matrix.to_dense().abs().float())

    options = {"checkpoint": tmp_path / "run", "resume": True, "epochs": 2, "members": members}
    first, resumed = (fit(Mixed(torch.ones(4, 4).tril()), (X, Y), **options) for _ in range(2))
    resumed.save(tmp_path / "posterior")
    loaded = pw.load(tmp_path / "posterior", Mixed(torch.eye(4)))
    assert torch.equal(loaded.predict(X).mean, first.predict(X).mean)
    assert loaded.contents.model.matrix.layout == first.contents.model.matrix.layout
