import pytest

from dcnn.data.packing import pack_dataset
from dcnn.data.readers.factory import find_layout
from dcnn.data.readers.label_files import read_labels
from dcnn.errors import UserError
from dcnn.recipe.data import DataSettings
from tests.support.images import get_class_names, open_splits, write_file, write_tree

IMAGE_NAMES = ["img_1.JPEG", "img_2.JPEG", "img_3.JPEG"]
LABELS = ["dog", "café", "dog"]

EQUIVALENT_FILES = {
    "csv": "img_2.JPEG,café\nimg_1.JPEG,dog\nimg_3.JPEG,dog\n",
    "header and no suffixes": "ImageId,Label\nimg_1,dog\nimg_2,café\nimg_3,dog",
    "from Excel": "\ufeffsep=;\r\nMy labels, v2;\r\n;\r\nfile;class\r\n"
    '"img_1";"dog"\r\n;\r\nimg_2;café\r\nimg_3;dog\r\n',
    "old Mac": "img_1,dog\rimg_2,café\rimg_3,dog\r",
    "tabs and boxes": "img_1.JPEG\tdog\t0\t3\nimg_2.JPEG\tcafé\t1\t4\nimg_3.JPEG\tdog\t2\t5\n",
    "spaces": "img_1.JPEG   dog\nimg_2.JPEG  café \n img_3.JPEG dog\n",
    "class first": "dog, val/IMG_1.jpeg\ncafé, val/IMG_2.jpeg\ndog, val/IMG_3.jpeg\n",
    "pandas": ",file,label\n0,val\\img_1.JPEG,dog\n1,val\\img_2.JPEG,café\n2,val\\img_3.JPEG,dog\n",
    "more rows than images": "img_0,cat\nimg_1,dog\nimg_1,dog\nimg_2,cafe\u0301\nimg_3,dog\n",
    "predictions": "image,old_prediction,label\nimg_1,dog,dog\nimg_2,dog,café\nimg_3,café,dog\n",
    "numbers and names": "Image ID,label,Class Name\nimg_1,1,dog\nimg_2,0,café\nimg_3,1,dog\n",
    "one on each line": "dog\r\ncafé\r\n\r\ndog\r\n\r\n",
}


def parse_labels(tmp_path, text, image_names=IMAGE_NAMES, classes=()):
    content = text if isinstance(text, bytes) else text.encode()
    return read_labels(write_file(tmp_path / "labels.csv", content), image_names, set(classes))


@pytest.mark.parametrize("form", EQUIVALENT_FILES)
@pytest.mark.parametrize("classes", [(), LABELS])
def test_equivalent_files_give_same_labels(tmp_path, form, classes):
    assert parse_labels(tmp_path, EQUIVALENT_FILES[form], classes=classes) == LABELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("490\n361\n171\n", "as numbers"),
        ("img_1.JPEG 65\nimg_2.JPEG 970\nimg_3.JPEG 230\n", "as numbers"),
        ("img_1,dog\nimg_3,dog\n", "no class for img_2"),
        ("img_1,dog\nimg_2,\nimg_3,dog\n", "no class for img_2"),
        ("img_1,dog\nimg_2,dog\nimg_2,cat\nimg_3,dog\n", "img_2.JPEG several classes: cat, dog"),
        ("img_1,dog,cat\nimg_2,cat,dog\nimg_3,dog,dog\n", "which column"),
        ("image,truth,guess\nimg_1,Dog,dog\nimg_2,Cat,dog\nimg_3,Dog,dog\n", "'truth', 'guess'"),
        ("image,label,class\nimg_1,dog,dog\nimg_2,cat,dog\nimg_3,dog,cat\n", "'label', 'class'"),
        ("label\ndog\ncat\ndog\n", "4 lines for 3 images"),
        ("", "0 lines for 3 images"),
        ("img_1,dog\n".encode("utf-16"), "not UTF-8"),
        ("img_1,café\n".encode("cp1252"), "not UTF-8"),
    ],
)
@pytest.mark.parametrize("classes", [(), ("dog", "cat")])
def test_ambiguous_or_incomplete_file_is_refused(tmp_path, text, message, classes):
    with pytest.raises(UserError, match=message):
        parse_labels(tmp_path, text, classes=classes)


def test_numeric_labels_match_numeric_class_names(tmp_path):
    assert parse_labels(tmp_path, "img_1,7\nimg_2,10\nimg_3,7\n", classes=["7", "10"]) == ["7", "10", "7"]


def test_names_and_classes_may_contain_spaces_and_commas(tmp_path):
    text = '"a, b.jpg",sea lion\nc d.jpg,"tench, Tinca"\n'
    assert parse_labels(tmp_path, text, ["a, b.jpg", "c d.jpg"]) == ["sea lion", "tench, Tinca"]


def test_row_numbers_are_not_image_names(tmp_path):
    text = "row,file,class\n1,3.jpg,a\n2,1.jpg,b\n3,2.jpg,c\n"
    assert parse_labels(tmp_path, text, ["1.jpg", "2.jpg", "3.jpg"]) == ["b", "c", "a"]
    text = text.replace(".jpg", "")
    assert parse_labels(tmp_path, text, ["1.jpg", "2.jpg", "3.jpg"]) == ["b", "c", "a"]
    with pytest.raises(UserError, match=r"which column .* names the images"):
        parse_labels(tmp_path, text.replace("file", "number"), ["1.jpg", "2.jpg", "3.jpg"])


def test_label_lines_require_unambiguous_image_order(tmp_path):
    with pytest.raises(UserError, match="order of the images is ambiguous"):
        parse_labels(tmp_path, "a\nb\nc\n", ["1.jpg", "10.jpg", "2.jpg"])


def test_flat_directory_is_matched_to_training_classes(tmp_path):
    write_tree(tmp_path, "train/cat/1.jpg", "train/dog/1.jpg", "val/images/x.jpg", "val/images/y.jpg")
    labels_path = str(write_file(tmp_path / "val/annotations.txt", b"y.jpg\tcat\nx.jpg\tdog\n"))
    assert open_splits(tmp_path, val_labels=labels_path)["val"].labels.tolist() == [1, 0]
    val_only_settings = DataSettings(str(tmp_path / "val/images"), val_labels=labels_path)
    assert get_class_names(find_layout(val_only_settings)["val"]()) == ["dog", "cat"]


@pytest.mark.parametrize("start", ["", "ILSVRC", "ILSVRC/Data/CLS-LOC"])
def test_kaggle_tree_needs_no_option(tmp_path, start):
    names = [
        "train/n01440764/1.JPEG",
        "train/n01443537/1.JPEG",
        "val/v_1.JPEG",
        "val/v_2.JPEG",
        "test/t.JPEG",
    ]
    write_tree(tmp_path / "ILSVRC/Data/CLS-LOC", *names)
    write_file(tmp_path / "ILSVRC/Annotations/CLS-LOC/val/v_1.xml", b"")
    rows = b"ImageId,PredictionString\nv_2,n01440764 1 2 3 4 \nv_1,n01443537 1 2 3 4 n01443537 5 6 7 8 \n"
    write_file(tmp_path / "LOC_val_solution.csv", rows)
    splits = open_splits(tmp_path / start)
    assert (list(splits), splits["val"].labels.tolist()) == (["train", "val"], [1, 0])


def test_label_may_differ_from_its_class_in_case_and_spacing(tmp_path):
    (tmp_path / "labels.csv").write_text("a.jpg,Golf\xa0ball\nb.jpg,Bass\nc.jpg,BASS\n", encoding="utf-8")
    labels = read_labels(tmp_path / "labels.csv", ["a.jpg", "b.jpg", "c.jpg"], {"golf ball", "bass", "Bass"})
    assert labels == ["golf ball", "Bass", "BASS"]


def test_space_in_class_name_is_no_separator(tmp_path):
    labels = ["apple", "apple pie", "apple"]
    text = "".join(f"{image} {label}\n" for image, label in zip(IMAGE_NAMES, labels, strict=True))
    assert parse_labels(tmp_path, text, classes=labels) == labels


def test_label_column_wins_over_column_with_more_exact_class_names(tmp_path):
    text = "image,label,old_prediction\nimg_1,Cat,dog\nimg_2,dog,cat\nimg_3,CAT,dog\n"
    assert parse_labels(tmp_path, text, classes=["cat", "dog"]) == ["cat", "dog", "cat"]


def test_rows_of_other_directory_label_nothing(tmp_path):
    path = write_file(tmp_path / "labels.csv", b"train/1.jpg,cat\nval/1.jpg,dog\ntrain/2.jpg,cat\n")
    assert read_labels(path, ["1.jpg"], [], "val") == ["dog"]
    with pytest.raises(UserError, match=r"no class for 2\.jpg"):
        read_labels(path, ["1.jpg", "2.jpg"], [], "val")


def read_samples(path, **options):
    """Return "name=class" for each sample, by split."""
    return {
        name: [*map("=".join, zip(split.get_relative_names(), get_class_names(split), strict=True))]
        for name, split in open_splits(path, holdout=0, **options).items()
    }


def write_text(path, text):
    return str(write_file(path, text.encode()))


def test_training_table_labels_directory_and_pack(tmp_path):
    root = write_tree(tmp_path / "data", *(f"train_images/{name}.jpg" for name in "abc"), "test_images/d.jpg")
    labels_path = write_text(root / "train.csv", "patient,image_id,label\nx,c,0\ny,a,10.0\nx,b,0\n")
    expected = {"train": ["a.jpg=10", "b.jpg=0", "c.jpg=0"]}
    assert read_samples(root, labels=labels_path) == expected
    pack_dataset(DataSettings(str(root), labels=labels_path), tmp_path / "pack")
    assert read_samples(tmp_path / "pack") == expected
    with pytest.raises(UserError, match="has its own labels"):
        read_samples(tmp_path / "pack", labels=labels_path)


@pytest.mark.parametrize(
    "tables",
    [
        {"labels": "path,label,split\nx/1.jpg,cat,train\ny/1.jpg,dog,Train\nx/2.jpg,dog,valid\n"},
        {"labels": "path,label,is_valid\nx/1.jpg,cat,False\ny/1.jpg,dog,False\nx/2.jpg,dog,True\n"},
        {"labels": "x/1.jpg,cat\ny/1.jpg,dog\n", "val_labels": "2.jpg,Dog\n"},
    ],
)
def test_tables_split_one_directory(tmp_path, tables, caplog):
    root = write_tree(tmp_path / "data", "x/1.jpg", "x/2.jpg", "y/1.jpg", "z/unlisted.jpg")
    options = {key: write_text(tmp_path / f"{key}.csv", text) for key, text in tables.items()}
    assert read_samples(root, **options) == {"train": ["x/1.jpg=cat", "y/1.jpg=dog"], "val": ["x/2.jpg=dog"]}
    assert f"Skipping the images in {root / 'z'} that" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("missing.jpg,cat\na.jpg,cat\nb.jpg,dog\n", "lists 'missing.jpg', but .* has no such image"),
        ("id,label\nmissing,cat\na,cat\nb,dog\n", "lists 'missing'"),
        ("a.jpg,cat\nb.jpg,Cat\n", "the classes 'Cat' and 'cat'"),
        ("a.jpg,cat\nb.jpg,NaN\n", "label 'NaN', which does not look like a class"),
        ("a.jpg,0\nb.jpg,1\nx/1.jpg,about 1\n", "label 'about 1'"),
        ("a.jpg,cat\nb.jpg,\n", "no class for b.jpg"),
        ("a.jpg,cat\n1.jpg,dog\n", "could be x/1.jpg or y/1.jpg"),
        ("image,grade,patient\na.jpg,1,x\nb.jpg,2,y\n", "'grade', 'patient'"),
        ("image,label,split\na.jpg,cat,0\nb.jpg,dog,1\n", "column 'split' .* holds '0'"),
        ("cat\ndog\n", "names none of the images"),
    ],
)
def test_invalid_training_table_is_refused(tmp_path, text, message):
    root = write_tree(tmp_path / "data", "a.jpg", "b.jpg", "x/1.jpg", "y/1.jpg")
    with pytest.raises(UserError, match=message):
        open_splits(root, labels=write_text(tmp_path / "labels.csv", text))


@pytest.fixture
def synset_directory(tmp_path):
    names = [f"{split}/n0000000{index}/1.jpg" for split in ("train", "val") for index in range(4)]
    return write_tree(tmp_path / "data", *names[:-1])


@pytest.mark.parametrize(
    "text",
    [
        "n00000003\nn00000001\n",
        '\ufeffClass;\r\n"n00000003";\r\n;\r\n N00000001 ;\r\n',
        "n00000003 tench, Tinca tinca\nn00000001\tgoldfish",
    ],
)
def test_class_list_selects_and_orders_classes(synset_directory, tmp_path, text):
    pack_dataset(DataSettings(str(synset_directory)), tmp_path / "pack")
    for path in (synset_directory, tmp_path / "pack"):
        splits = open_splits(path, classes=write_text(tmp_path / "classes.txt", text))
        assert splits["train"].classes == ["n00000003", "n00000001"]
        assert (splits["train"].labels.tolist(), splits["val"].labels.tolist()) == ([1, 0], [1])
        assert splits["train"].get_relative_names() == ["n00000001/1.jpg", "n00000003/1.jpg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n00000001\nn00000009\n", "lists 'n00000009', but the data has no image"),
        ("n00000001\nn00000002\nn00000001\n", "n00000001 more than once"),
        ("\n", "lists no class"),
    ],
)
def test_invalid_class_list_is_refused(synset_directory, tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        open_splits(synset_directory, classes=write_text(tmp_path / "classes.txt", text))


def test_only_column_beside_image_and_split_needs_label_header(tmp_path):
    root = write_tree(tmp_path / "data", "a.jpg", "b.jpg")
    labels_path = write_text(root / "train.csv", "image,split,width\na.jpg,train,640\nb.jpg,train,480\n")
    with pytest.raises(UserError, match=r"holds the classes \('width'\)"):
        read_samples(root, labels=labels_path)
