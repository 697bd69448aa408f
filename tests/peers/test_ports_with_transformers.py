"""The MiniLM, ViT and Whisper examples on the published weights, which are downloaded once."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import example
from sklearn.datasets import load_sample_image

import nuvec as nv

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
minilm, vit, whisper = map(example, ("minilm.py", "vit.py", "whisper.py"))
TEXTS = ["How do I bake bread?", "The train is late.", "Knead the dough, let it rise, and put it in a hot oven."]
SPEECH = "We are going to walk to the station, and then we will take the train to London."


def downloaded(port):
    try:
        return port.find_folder()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")


def peer(kind, folder):
    return getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def assert_close(what, ours, theirs):
    assert ours.shape == theirs.shape
    error = np.abs(np.asarray(ours) - np.asarray(theirs)).max()
    print(f"largest difference of {what}: {error:.1e}")
    assert error < 1e-3


def test_minilm(capsys):
    model = minilm.load(folder := downloaded(minilm))
    batch = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    tokens, mask = minilm.tokenize(folder, TEXTS, 512)
    assert tokens.tolist() == batch.input_ids.tolist() and not mask.all()
    minilm.main([*TEXTS, "--model", str(folder)])
    assert capsys.readouterr().out.splitlines()[0].endswith(TEXTS[2])
    want = peer("BertModel", folder)(**batch).last_hidden_state.numpy()
    assert_close("MiniLM's features", nv.compile(model.features)(tokens, mask), want)
    means = np.stack([row[seen].mean(0) for row, seen in zip(want, mask, strict=True)])
    assert_close("MiniLM's embeddings", nv.compile(model)(tokens, mask), means)


def test_vit(tmp_path, capsys):
    model, config = vit.load(folder := downloaded(vit))
    picture = pytest.importorskip("PIL.Image").fromarray(load_sample_image("china.jpg"))
    picture.save(path := tmp_path / "china.png")
    pixels = transformers.ViTImageProcessorPil.from_pretrained(folder)(picture, return_tensors="pt").pixel_values
    want = peer("ViTForImageClassification", folder)(pixels).logits
    vit.main([str(path), "--model", str(folder)])
    assert capsys.readouterr().out.splitlines()[0].endswith(config["id2label"][str(int(want.argmax()))])
    assert_close("ViT's logits", nv.compile(model)(vit.prepare(path, folder, 224)), want)


@pytest.fixture
def speech(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng to speak")
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / "speech.wav", SPEECH], check=True)
    return tmp_path / "speech.wav"


def test_whisper(speech, capsys):
    model, settings = whisper.load(folder := downloaded(whisper))
    sound, theirs = whisper.read_sound(speech), peer("WhisperForConditionalGeneration", folder)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    for language in ("de", None):
        [words] = whisper.transcribe(model, settings, sound, language)
        assert words == theirs.generate(features, language=language, task="transcribe")[0].tolist()
    whisper.main([str(speech), "--model", str(folder)])
    assert "walk to the station" in capsys.readouterr().out
    spectrogram = whisper.log_mel(nv.pad(sound, (0, model.samples - len(sound))), 80)[None]
    assert_close("the spectrogram", spectrogram, features.mT)
    tokens = torch.tensor([[50258, 50259, 50359, 50363, *words]])
    want = theirs(features, decoder_input_ids=tokens)
    assert_close("Whisper's logits", nv.compile(model)(spectrogram, tokens.numpy()), want.logits)
    assert_close("Whisper's memory", nv.compile(model.encode)(features.mT.numpy()), want.encoder_last_hidden_state)


def exported(folder, f, *examples, dynamic_axes=None):
    """`f`, run by ONNX Runtime."""
    pytest.importorskip("onnx")
    nv.export_onnx(folder / "model.onnx", f, *examples, dynamic_axes=dynamic_axes)
    session = pytest.importorskip("onnxruntime").InferenceSession(folder / "model.onnx")
    return lambda *x: session.run(None, {port.name: y for port, y in zip(session.get_inputs(), x, strict=True)})[0]


def test_onnx_runtime_reproduces_minilm_at_other_shapes(tmp_path):
    def batch(count, length):
        rng = np.random.default_rng(length)
        return rng.integers(1000, 20_000, (count, length)), np.arange(length) < rng.integers(1, length + 1, (count, 1))

    model = minilm.load(downloaded(minilm))
    run = exported(tmp_path, model, *batch(2, 9), dynamic_axes={0: [0, 1], 1: [0, 1]})
    for shape in ((1, 1), (5, 23), (2, 512)):
        assert_close(f"MiniLM in ONNX at {shape}", run(*batch(*shape)), nv.compile(model)(*batch(*shape)))


def test_onnx_runtime_reproduces_vit_at_other_batches(tmp_path):
    model, images = vit.load(downloaded(vit))[0], np.random.default_rng(0).random((3, 224, 224, 3), np.float32)
    run, want = exported(tmp_path, model, images[:1], dynamic_axes={0: [0]}), nv.compile(model)(images)
    for count in (2, 3):
        assert_close(f"ViT in ONNX at {count}", run(images[:count]), want[:count])


def test_onnx_runtime_reproduces_whisper_at_other_shapes_and_transcribes(speech, tmp_path):
    (model, settings), rng = whisper.load(downloaded(whisper)), np.random.default_rng(0)
    sound = np.pad(sound := whisper.read_sound(speech), (0, model.samples - len(sound)))
    spectrograms = np.array([whisper.log_mel(x, 80) for x in (sound, np.roll(sound, 50_000))])
    run = exported(
        tmp_path, model, spectrograms[:1], rng.integers(50_000, size=(1, 4)), dynamic_axes={0: [0], 1: [0, 1]}
    )
    for shape in ((2, 1), (2, 17), (1, 448)):
        inputs = spectrograms[: shape[0]], rng.integers(50_000, size=shape)
        assert_close(f"Whisper in ONNX at {shape}", run(*inputs), nv.compile(model)(*inputs))
    rules = (
        nv.array(whisper.allowed_tokens(settings, 51_865)),
        settings["decoder_start_token_id"],
        settings["eos_token_id"],
    )
    run = exported(tmp_path, lambda x: whisper.greedy(model, x, *rules), np.zeros_like(sound))
    assert run(sound).tolist() == whisper.greedy(model, sound, *rules).tolist()
