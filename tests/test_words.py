import json

import pytest

from patchnet import PatchNetError
from patchnet.words import class_texts, readable, vocabulary


@pytest.mark.parametrize("name", ["living_room", "LivingRoom", "03-living-room", "03_Living Room", "LIVING_ROOM"])
def test_folder_names_are_read_as_people_write_them(name):
    assert readable(name) == "living room"


def test_a_prompt_replaces_a_name_and_a_number_says_nothing():
    assert class_texts(["k1", "007", "Bed_Room"], {"k1": "a kitchen"})[:2] == [
        ["a kitchen", "a photo of a kitchen"],
        [],
    ]
    with pytest.raises(PatchNetError, match="k2"):
        class_texts(["k1"], {"k2": "a kitchen"})
    with pytest.raises(PatchNetError, match="k1 are empty"):
        class_texts(["k1"], {"k1": " "})
    assert class_texts(["k1"], {"k1": "a\xa0kitchen\0"})[0][0] == "a kitchen"


@pytest.mark.parametrize(
    "content",
    [b"bed\nT\xc3\xbcr\n", b"\xef\xbb\xbfbed\r\n\r\n T\xc3\xbcr \r\nBed", b"# mine\nword\n- bed\n- Tu\xcc\x88r"],
)
def test_a_vocabulary_file_as_people_save_it(content, tmp_path):
    (tmp_path / "words.txt").write_bytes(content)
    assert vocabulary(tmp_path / "words.txt") == vocabulary("bed, Tür") == ["bed", "Tür"]


def test_a_vocabulary_of_one_word_or_of_too_many_is_refused():
    for words in (["bed", "Bed"], [f"w{index}" for index in range(30_001)]):
        with pytest.raises(PatchNetError, match="different words"):
            vocabulary(words)


def test_every_command_takes_a_model_from_names_alone(command, tiny_backbones, scenes, tmp_path):
    names = sorted(folder.name for folder in scenes.iterdir())
    code, out, _ = command("fit", "--classes", f"[{', '.join(names)}]", "--out", "run")
    assert code == 0 and "not calibrated" in out
    code, out, err = command("predict", "run", scenes / "park/000.png")
    assert code == 0 and out.splitlines()[1].split(",")[1] in names and "not calibrated" in err
    assert command("test", "run", "--data.root", scenes, "--out", "test.json")[0] == 0
    assert json.loads((tmp_path / "test.json").read_text())["images"] == 33
    for words in (["explain", "--out", "why"], ["embed", "--out", "codes.npz"]):
        assert command(words[0], "run", scenes / "park/000.png", *words[1:])[0] == 0
    assert "not calibrated" in (tmp_path / "why/index.html").read_text()
    assert command("export", "run", "--out", "model.onnx")[0] == 0
    assert "two or more" in command("fit", "--classes", "[kitchen, kitchen]", "--out", "other")[2]
