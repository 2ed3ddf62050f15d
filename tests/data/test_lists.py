import pytest

from datamodules import DensePatchDataModule
from datamodules.listing import layout_of, list_items
from patchnet import PatchNetError

CLEAN = "path,label,split\nin/a b.jpg,café,train\nin/c.jpg,07,test\n"


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(root, partition=1):
    items = list_items(root, layout_of(root), partition)
    return [(item.path.name, item.label, item.split) for item in items]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\").replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";") + ";;\n",
        CLEAN.replace(",", "\t"),
        CLEAN.replace("path,label,split", "filename,class,set"),
        CLEAN.replace("path,label,split", "Image,Category,Subset"),
        'path,label,split,note,set\nin/a b.jpg,café,train,"big\nlike in/c.jpg, too",A\nin/c.jpg,07,test,,B',
        'My photos,,\n\nSplit, Label ,PATH,note\nTraining, cafe\u0301 ,"in/a b.jpg","x, y"\n,,\nTEST,07,./in/c.jpg',
    ],
)
def test_a_table_as_spreadsheets_save_it(tmp_path, text):
    touch(tmp_path, "in/a b.jpg", "in/c.jpg")
    (tmp_path / "list.csv").write_bytes(text.encode())
    assert listed(tmp_path / "list.csv") == [("a b.jpg", "café", "train"), ("c.jpg", "07", "test")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (b"this,that\na,b", "header"),
        (b"file,image,class\na,b,c", "file and image could each be the path"),
        (b'path,label,note\na.jpg,x,"big room\nb.jpg,x,\nc.jpg,y,', "Line 2 .* opens a quote .* b.jpg"),
        (b'path,label,note\nc.jpg,y,\na.jpg,x,"big\nb.jpg,x,5"\nd.jpg,y,', "Line 3 .* opens a quote .* b.jpg"),
        (b"path,label\na.jpg,#N/A", "Line 2 .* #N/A in place of a label"),
        (b"path,label,group\na.jpg,x,#REF!", "in place of a group"),
        (b"path,label\na.jpg,kitchen|dining_room", "several labels"),
        (b"path,label\na.jpg,x\nb.jpg,y\nc.jpg,x; y", "Line 4 .* several labels"),
        (b"path,label\na.jpg,", "Line 2 .* lacks a label"),
        (b"path,label,split\na.jpg,x,later", "'later'"),
        (b"path,label\na.jpg,x\na.jpg,y", "Line 3 .* again"),
        (b"path,label\na.jpg,x,y", "more cells"),
        (CLEAN.encode(), "2 of 2 listed images are missing: .*a b.jpg"),
    ],
)
def test_a_bad_table_says_why(tmp_path, content, message):
    touch(tmp_path, "b.jpg")
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(PatchNetError, match=message):
        listed(tmp_path / "list.csv")


def test_a_number_is_one_class_however_it_is_written(tmp_path):
    touch(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    (tmp_path / "list.csv").write_text("path,label\na.jpg,1\nb.jpg,1.0\nc.jpg,2.00")
    assert [label for _, label, _ in listed(tmp_path / "list.csv")] == ["1", "1", "2"]


def test_a_group_stays_in_one_split(scenes, tmp_path):
    rooms = {str(path): f"{path.parent.name} {int(path.stem) // 3}" for path in scenes.glob("*/*")}
    lines = [f"{path},{room.split()[0]},{room}" for path, room in rooms.items()]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *lines]))
    data = DensePatchDataModule(tmp_path / "list.csv")
    sides = [{rooms[path] for path in data.images(split).paths} for split in ("train", "val", "test")]
    assert [len(side) for side in sides] == [6, 3, 3]


def test_indoor67(tmp_path):
    touch(tmp_path, "Images/bar/a b.jpg", "Images/gym/a b.jpg", "Images/gym/unlisted.jpg")
    (tmp_path / "TrainImages.txt").write_bytes("\ufeffbar\\a b.jpg\r\n".encode())
    (tmp_path / "TestImages.txt").write_text("gym/a b.jpg")
    assert listed(tmp_path) == [("a b.jpg", "bar", "train"), ("a b.jpg", "gym", "test")]


def test_sun397(tmp_path):
    touch(tmp_path, "a/abbey/sun_1.jpg", "a/apse/indoor/sun_2.jpg", "ClassName.txt")
    (tmp_path / "Training_07.txt").write_text("/a/abbey/sun_1.jpg\n")
    (tmp_path / "Testing_07.txt").write_text("/a/apse/indoor/sun_2.jpg\n")
    assert listed(tmp_path, 7) == [("sun_1.jpg", "abbey", "train"), ("sun_2.jpg", "apse/indoor", "test")]


def test_places365_takes_its_numbers_from_the_file(tmp_path):
    touch(tmp_path, "data_256/d/desert/sand/1.jpg", "val_256/v.jpg")
    (tmp_path / "categories_places365.txt").write_text("/d/desert/sand 0\n/d/desert_road 1")
    (tmp_path / "places365_train_standard.txt").write_text("/d/desert/sand/1.jpg 0\n")
    (tmp_path / "places365_val.txt").write_text("v.jpg 1\n")
    assert listed(tmp_path) == [("1.jpg", "desert/sand", "train"), ("v.jpg", "desert_road", "test")]


def test_places205(tmp_path):
    touch(tmp_path, "images256/a/abbey/1.jpg", "images256/i/inn/outdoor/2.jpg")
    (tmp_path / "train_places205.csv").write_text("a/abbey/1.jpg 0\n")
    (tmp_path / "val_places205.csv").write_text("i/inn/outdoor/2.jpg 1\n")
    assert listed(tmp_path) == [("1.jpg", "abbey", "train"), ("2.jpg", "inn/outdoor", "test")]


def test_caltech256_draws_its_training_images(tmp_path):
    touch(tmp_path, "257.clutter/1.jpg", "198.spider/RENAME2", "056.dog/greg/1.jpg")
    touch(tmp_path, *(f"{folder}/{number}.jpg" for folder in ("056.dog", "198.spider") for number in range(9)))
    data = DensePatchDataModule(tmp_path, per_class=4, val_fraction=0, check=False)
    assert (len(data.images("train")), len(data.images("test")), data.classes) == (8, 10, ["dog", "spider"])


def test_imagenets_validation_images_are_the_test_split(tmp_path):
    touch(tmp_path, "train/n01440764/1.JPEG", "val/n01440764/2.JPEG", "test/3.JPEG")
    assert listed(tmp_path) == [("1.JPEG", "n01440764", "train"), ("2.JPEG", "n01440764", "test")]
