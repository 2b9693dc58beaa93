"""Scale images that are signed or have more than 8 bits to uint8."""

import numpy as np

# The inclusive (low, high) values that become 0 and 255.
PixelRange = tuple[int, int]

FULL_16_BIT_RANGE = (0, 2**16 - 1)
# Under the full 16-bit range, smaller values keep at most 16 gray levels.
_MIN_16_BIT_PEAK = 2**12
_OUTLIER_QUANTILE = 0.001


def scale_to_uint8(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Divide `pixel_range` into 256 equal bins, and clip the integer `values` that lie outside it.

    Without a range, use the full 16-bit range, but raise ValueError if that would erase the image.
    """
    if pixel_range is None:
        minimum, maximum = int(values.min()), int(values.max())
        if minimum < 0 or maximum > FULL_16_BIT_RANGE[1] or minimum < maximum < _MIN_16_BIT_PEAK:
            raise ValueError(
                f"its values, {minimum} to {maximum}, need a pixel range, and the model was not trained "
                "with one (data.pixel_range)"
            )
    low, high = pixel_range or FULL_16_BIT_RANGE
    offsets = values.astype(np.int64).clip(low, high) - low
    return (offsets * 256 // (high - low + 1) if high - low >= 255 else offsets * 255 // (high - low)).astype(
        np.uint8
    )


def compute_pixel_range(values: np.ndarray, minimum: int, maximum: int) -> PixelRange:
    """Return (minimum, maximum), narrowed where outliers, such as hot pixels, would use most gray levels.

    `values` is a sample of the pixels. Its central 99.8% get at least a third of the gray levels.
    """
    low, high = map(int, np.quantile(values, [_OUTLIER_QUANTILE, 1 - _OUTLIER_QUANTILE], method="nearest"))
    if span := high - low:
        return max(minimum, low - span), min(maximum, high + span)
    return minimum, max(maximum, minimum + 1)
