"""What sets a picture or video apart from an ordinary one."""

from enum import IntFlag


class Trait(IntFlag):
    """The numbers are in keys and in the memo, so they never change."""

    INTERLACED = 1
    TRANSPARENT = 2  # of a video
    RESHAPED = 4  # its frames change shape
    WIDE_GAMUT = 8  # stated by number, and converted
    REORDERED = 16  # its timestamps are in decoding order
    LATE_START = 32  # it has data before its first frame that can be shown
    ANIMATED = 64
    PAIRED = 128  # of a control that follows its target frame for frame, and not by time
    RETIMED = 256  # its rate is not its packets' average
    JITTERY = 512
    STITCHED = 1024  # its timestamps jump or are missing, so they cannot be sought
    HDR = 2048
    ODD_COLOURS = 4096  # stated by number, and not converted
    CUT = 8192  # of an animation that ends early, but whose first frame is whole


ORDINARY = Trait(0)

# Release 1 stored other values for these, so an entry that one of them touches has it in its key. That spares all
# other entries, which raising PREPROCESSING would not. The words are the plan's.
CORRECTIONS = {
    Trait.INTERLACED: "now deinterlaced",
    Trait.TRANSPARENT: "transparency now shows the background",
    Trait.RESHAPED: "no longer stretched",
    Trait.WIDE_GAMUT: "colours now converted to sRGB",
    Trait.REORDERED: "frames now in their playing order",
    Trait.LATE_START: "now starts at the first frame that plays",
    Trait.ANIMATED: "animation now a clip",
    Trait.PAIRED: "control now matched frame for frame",
}
KEYED = sum(CORRECTIONS)
