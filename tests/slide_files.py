"""Writers of small slide files, valid and corrupt, for tests."""

import struct

import cv2
import imagecodecs
import numpy as np
import tifffile

APERIO_DESCRIPTION = "Aperio Image Library\r\ntest|AppMag = 20|MPP = {}"


def generate_pattern(height=500, width=700, seed=0):
    """Return smoothly varying RGB pixels, which compression and interpolation change little."""
    coarse = np.random.default_rng(seed).integers(40, 220, (height // 16 + 2, width // 16 + 2, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def write_tiled(path, rgb, **options):
    options = {"tile": (128, 128), "photometric": "rgb", "compression": "zlib", "metadata": None} | options
    tifffile.imwrite(path, rgb, **options)
    return path


def write_aperio_rgb_jpeg(path, rgb, mpp=0.5, tile_px=240):
    """Write JPEG tiles like Aperio's scanners: RGB, not YCbCr, with no colour marker and shared tables."""
    padded = np.pad(rgb, ((0, -rgb.shape[0] % tile_px), (0, -rgb.shape[1] % tile_px), (0, 0)), "edge")
    tiles = []
    for y, x in np.ndindex(padded.shape[0] // tile_px, padded.shape[1] // tile_px):
        pixels = np.ascontiguousarray(
            padded[y * tile_px : (y + 1) * tile_px, x * tile_px : (x + 1) * tile_px]
        )
        jpeg = imagecodecs.jpeg8_encode(pixels, 80, colorspace="RGB", outcolorspace="RGB", optimize=False)
        tables = b""
        frame = b""
        offset = 2
        while (marker := jpeg[offset + 1]) != 0xDA:  # start of scan
            end = offset + 2 + int.from_bytes(jpeg[offset + 2 : offset + 4])
            if marker in (0xC4, 0xDB):  # Huffman and quantisation tables
                tables += jpeg[offset:end]
            elif marker == 0xC0:  # start of frame
                frame = bytearray(jpeg[offset:end])
            offset = end
        scan = bytearray(jpeg[offset:])
        frame[10:19:3] = scan[5:11:2] = b"\0\1\2"  # component ids that do not spell RGB
        tiles.append(b"\xff\xd8" + bytes(frame + scan))
    return write_tiled(
        path,
        iter(tiles),
        shape=rgb.shape,
        dtype=np.uint8,
        tile=(tile_px, tile_px),
        compression="jpeg",
        compressionargs={"outcolorspace": "rgb"},
        subsampling=(1, 1),
        jpegtables=b"\xff\xd8" + tables + b"\xff\xd9",
        description=APERIO_DESCRIPTION.format(mpp),
    )


def convert_to_ycbcr(rgb):
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]


def overwrite_tags(path, **values):
    """Overwrite the tags `values` of the first page, and nothing else."""
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name, value in values.items():
            tiff.pages[0].tags[name].overwrite(value)
    return path


def write_pages(path, images, descriptions, **options):
    """Write each of `images` as a tiled page."""
    with tifffile.TiffWriter(path) as tiff:
        for image, description in zip(images, descriptions, strict=True):
            common = {"tile": (128, 128), "photometric": "rgb", "metadata": None}
            tiff.write(image, description=description, **common | options)
    return path


def write_ventana(path, rgb):
    """Write a valid file whose tiles join in a direction that OpenSlide rejects, like a DP 200's."""
    scan = b'<iScan Magnification="20" ScanRes="0.5"/>'
    joints = b"""<EncodeInfo><SlideStitchInfo><ImageInfo AOIScanned="1" Width="128" Height="128" NumRows="1"
    NumCols="2" Pos-X="0" Pos-Y="0">
    <TileJointInfo Direction="LEFT" Tile1="1" Tile2="2" OverlapX="9" OverlapY="0" Confidence="99"/>
    </ImageInfo></SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin>
    </EncodeInfo>"""
    with tifffile.TiffWriter(path) as tiff:
        for description, xml in (("Label_Image", scan), ("level=0 mag=20 quality=90", joints)):
            xmp = [(700, "B", len(xml), xml, True)]
            tiff.write(rgb, tile=(128, 128), description=description, metadata=None, extratags=xmp)
    return path


def corrupt_tile(path, index, page=0, corruption="zeros"):
    with tifffile.TiffFile(path) as tiff:
        start = tiff.pages[page].dataoffsets[index]
        size = tiff.pages[page].databytecounts[index]
    data = bytearray(path.read_bytes())
    if corruption == "zeros":
        data[start : start + size] = bytes(size)
    elif corruption == "early end":
        data[start + size * 3 // 4 : start + size * 3 // 4 + 2] = b"\xff\xd9"
    elif corruption == "zeroed end":
        data[start + size * 3 // 4 : start + size] = bytes(size - size * 3 // 4)
    path.write_bytes(data)


def drop_tile(path, index):
    """Set the byte count of tile `index` of level 0 to zero, which means unscanned."""
    with tifffile.TiffFile(path) as tiff:
        counts = list(tiff.pages[0].databytecounts)
    counts[index] = 0
    overwrite_tags(path, TileByteCounts=counts)


def write_leica(path, rgb, corner):
    """Write a Leica scan at 0.5 um, whose scanned area starts at the level-0 pixel `corner`."""
    height, width = rgb.shape[:2]
    xml = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="2000000" sizeY="2000000"><image>
    <pixels sizeX="{width}" sizeY="{height}">
    <dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
    <view sizeX="{width * 500}" sizeY="{height * 500}"
    offsetX="{corner[0] * 500}" offsetY="{corner[1] * 500}"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image></collection></scn>"""
    return write_tiled(path, rgb, description=xml, resolution=(20000, 20000), resolutionunit="centimeter")


def write_dicom(directory, images, mpp=0.5, tile_px=128):
    """Write `images` as the uncompressed levels of a DICOM slide, and return `directory`."""

    def encode_element(tag, representation, value):
        if isinstance(value, str):
            value = value.encode() + (b"\0" if representation == "UI" else b" ") * (len(value) % 2)
        elif isinstance(value, int):
            value = struct.pack("<H" if representation == "US" else "<I", value)
        elif representation == "SQ":
            value = struct.pack("<HHI", 0xFFFE, 0xE000, len(value)) + value
        length_format = "<xxI" if representation in ("OB", "SQ") else "<H"
        header = struct.pack("<HH2s", tag >> 16, tag & 0xFFFF, representation.encode())
        return header + struct.pack(length_format, len(value)) + value

    directory.mkdir()
    slide_class = "1.2.840.10008.5.1.4.1.1.77.1.6"
    # Only level 0's spacing is reported by OpenSlide, so only it is written.
    spacing = encode_element(0x00280030, "DS", f"{mpp / 1000}\\{mpp / 1000}")
    for index, image in enumerate(images):
        padded = pad_to_multiple(image, tile_px)
        tiles = padded.reshape(-1, tile_px, padded.shape[1] // tile_px, tile_px, 3).swapaxes(1, 2)
        header = encode_element(0x00020002, "UI", slide_class)
        header += encode_element(0x00020010, "UI", "1.2.840.10008.1.2.1")
        elements = [
            (0x00080008, "CS", "ORIGINAL\\PRIMARY\\VOLUME\\NONE"),
            (0x00080016, "UI", slide_class),
            (0x00080018, "UI", f"1.2.3.{index}"),
            (0x0020000E, "UI", "1.2.3"),
            (0x00209311, "CS", "TILED_FULL"),
            (0x00280002, "US", 3),
            (0x00280004, "CS", "RGB"),
            (0x00280006, "US", 0),
            (0x00280008, "IS", str(tiles.shape[0] * tiles.shape[1])),
            (0x00280010, "US", tile_px),
            (0x00280011, "US", tile_px),
            (0x00280100, "US", 8),
            (0x00280101, "US", 8),
            (0x00280102, "US", 7),
            (0x00280103, "US", 0),
            (0x00480006, "UL", image.shape[1]),
            (0x00480007, "UL", image.shape[0]),
            *([(0x52009229, "SQ", encode_element(0x00289110, "SQ", spacing))] if index == 0 else []),
            (0x7FE00010, "OB", tiles.tobytes()),
        ]
        preamble = bytes(128) + b"DICM" + encode_element(0x00020000, "UL", len(header))
        body = b"".join(encode_element(*element) for element in elements)
        (directory / f"level{index}.dcm").write_bytes(preamble + header + body)
    return directory


def pad_to_multiple(rgb, multiple, fill=255):
    margins = [(0, -side % multiple) for side in rgb.shape[:2]]
    return np.pad(rgb, [*margins, (0, 0)], constant_values=fill)


def write_philips(path, images, downsamples, mpp=0.5):
    """Write a Philips TIFF file, whose description gives the spacing of each level."""
    spacings = [
        f'<Attribute Name="DICOM_PIXEL_SPACING">"{spacing}" "{spacing}"</Attribute>'
        for spacing in np.multiply(downsamples, mpp / 1000)
    ]
    levels = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation">{attribute}</DataObject>' for attribute in spacings
    )
    xml = f"""<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">
    <Attribute Name="PIM_DP_SCANNED_IMAGES"><Array><DataObject ObjectType="DPScannedImage">
    <Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>{spacings[0]}
    <Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>{levels}</Array></Attribute>
    </DataObject></Array></Attribute></DataObject>"""
    with tifffile.TiffWriter(path) as tiff:
        for index, image in enumerate(images):
            options = {"subfiletype": 1} if index else {"description": xml}
            tiff.write(image, tile=(128, 128), software="Philips DP v1.0", metadata=None, **options)
    return path


def write_czi(path, scenes):
    """Write a CZI file at 0.5 um, with one uncompressed subblock for each (x, y, rgb) of `scenes`."""

    def encode_segment(name, payload):
        return struct.pack("<16sqq", name, len(payload), len(payload)) + payload

    header_size = 544
    body = b""
    entries = b""
    for index, (x, y, rgb) in enumerate(scenes):
        entry = struct.pack("<2siqii6xi", b"DV", 3, header_size + len(body), 0, 0, 3)
        for name, start, size in ((b"X", x, rgb.shape[1]), (b"Y", y, rgb.shape[0]), (b"S", index, 1)):
            entry += struct.pack("<4siifi", name, start, size, 0, size)
        subblock_header = (struct.pack("<iiq", 0, 0, rgb.size) + entry).ljust(256, b"\0")
        body += encode_segment(b"ZISRAWSUBBLOCK", subblock_header + rgb[..., ::-1].tobytes())
        entries += entry
    width = max(x + rgb.shape[1] for x, _, rgb in scenes)
    height = max(y + rgb.shape[0] for _, y, rgb in scenes)
    xml = f"""<ImageDocument><Metadata><Information><Image><SizeX>{width}</SizeX><SizeY>{height}</SizeY>
    <SizeS>{len(scenes)}</SizeS></Image></Information><Scaling><Items>
    <Distance Id="X"><Value>5e-7</Value></Distance><Distance Id="Y"><Value>5e-7</Value></Distance>
    </Items></Scaling></Metadata></ImageDocument>""".encode()
    directory = encode_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(scenes)) + entries)
    metadata = encode_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    offset = header_size + len(body)
    attachments = encode_segment(b"ZISRAWATTDIR", bytes(256))
    offsets = offset, offset + len(directory), offset + len(directory) + len(metadata)
    header = struct.pack("<ii44xqq4xq", 1, 0, *offsets).ljust(header_size - 32, b"\0")
    path.write_bytes(encode_segment(b"ZISRAWFILE", header) + body + directory + metadata + attachments)
    return path
