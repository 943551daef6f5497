"""The classes of source and artifact that the default model distinguishes."""

import enum


class SourceClass(enum.IntEnum):
    """The cause of a peak. The network has one output for each class before SKY, in this order."""

    LAE = 0
    AGN = 1  # Lya of a narrow-lined AGN
    TYPE2 = 2  # a narrow ultraviolet line other than Lya: C IV, He II, C III]
    QSO = 3
    LBG = 4  # a Lyman-break galaxy with Lya in absorption
    OII = 5  # a galaxy with [O II] in the blue arm
    OIII = 6  # a dwarf whose strongest line is [O III]
    ELG = 7  # a galaxy with [O II] beyond the blue arm
    BLEND = 8  # a bright galaxy with an [O II] emitter behind it
    STAR = 9
    DEFECT = 10  # a hot pixel, a bad column, stray light, the edge of a mask
    HUMP = 11  # a weak excess some ten Angstrom wide, as real noise has in about one spectrum in a hundred
    TRACK = 12  # a cosmic ray along the fiber's trace
    SKY_LINE = 13  # the residual of an airglow or street-lamp line
    NOISE = 14
    SKY = 15  # an empty fiber
    NOT_LAE = 16  # a user's label that gives no class


OUTPUT_CLASSES = tuple(SourceClass)[: SourceClass.SKY]
ARTIFACT_CLASSES = OUTPUT_CLASSES[SourceClass.DEFECT : SourceClass.NOISE]
