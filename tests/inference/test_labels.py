import pytest
from timm.data import ImageNetInfo

from dcnn.errors import UserError
from dcnn.inference.labels import get_class_description, match_classes

SYNSETS = ImageNetInfo().label_names()


def test_match_classes_accepts_synsets_and_their_words():
    names = ["n03888257", "Tench", "golf_ball", "chainsaw", "church, church building"]
    assert match_classes(names, SYNSETS, "model") == [701, 0, 574, 491, 497]


def test_match_classes_rejects_ambiguous_word():
    with pytest.raises(UserError, match="crane could be n02012849 or n03126707"):
        match_classes(["crane"], SYNSETS, "model")


def test_match_classes_accepts_only_complete_imagenet_numbering():
    numeric_names = sorted(map(str, range(1000)))
    assert match_classes(numeric_names, SYNSETS[::-1], "model") == [999 - int(name) for name in numeric_names]
    with pytest.raises(UserError, match="has no class named 0, 1, 2, 3, 4 and 5 more"):
        match_classes(list("0123456789"), SYNSETS, "model")


def test_match_classes_prefers_exact_name():
    assert match_classes(["cat", "Cat", "Hot_Dog"], ["Cat", "cat", "hot dog"], "model") == [1, 0, 2]


def test_class_description_expands_only_known_synsets():
    assert [get_class_description(name) for name in ("n01440764", "n99999999", "cat")] == [
        "tench, Tinca tinca",
        "n99999999",
        "cat",
    ]
