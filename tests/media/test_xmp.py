import io
import struct

import pytest
from hypothesis import given
from PIL import Image

from support import corrupt_bytes
from tassel_edge.media.image_header import read_header
from tassel_edge.media.xmp import parse_xmp

DJI_URI = "http://www.dji.com/drone-dji/1.0/"
SKYDIO_DECLARATION = 'xmlns:s="https://www.skydio.com/drone-skydio/1.0/"'


def build_packet(body):
    return (
        '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        f'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">{body}</rdf:RDF>'
        '</x:xmpmeta><?xpacket end="w"?>'
    )


@pytest.mark.parametrize(
    "body",
    [
        f'<rdf:Description rdf:about="DJI" xmlns:drone-dji="{DJI_URI}" drone-dji:A="1"/>',
        f"<rdf:Description xmlns:ns1='{DJI_URI}'><ns1:A> 1 </ns1:A></rdf:Description>",
        '<rdf:Description xmlns:d="http://www.uav.com/drone-dji/1.0" d:A="&#49;"/>',
        f'<rdf:Description><A xmlns="{DJI_URI}">1</A></rdf:Description>',
        '<rdf:Description drone:A="1"/><!-- drone:A="2" -->',
    ],
)
def test_property_is_identified_by_namespace(body):
    assert parse_xmp(build_packet(body)) == {"dji:A": ["1"]}


def test_prefix_declaration_is_scoped_to_its_element():
    body = '<rdf:Description xmlns:Camera="http://example.com/" Camera:Pitch="1"/>'
    body += '<rdf:Description xmlns:Camera="http://pix4d.com/camera/1.0" Camera:Pitch="2"/>'

    assert parse_xmp(build_packet(body)) == {"unknown:Pitch": ["1"], "camera:Pitch": ["2"]}


@pytest.mark.parametrize("suffix", ["", "&"], ids=["well-formed", "malformed"])
@pytest.mark.parametrize(
    "element",
    [
        '<s:Camera s:Pitch="1"/>',
        '<s:Camera rdf:parseType="Resource"><s:Pitch>1</s:Pitch></s:Camera>',
        '<s:Camera><rdf:Description s:Pitch="1"/></s:Camera>',
    ],
)
def test_struct_members_and_array_items_are_parsed(element, suffix):
    array = "<s:Bands><rdf:Seq><rdf:li>a</rdf:li><rdf:li>b</rdf:li></rdf:Seq></s:Bands>"
    body = f"<rdf:Description {SKYDIO_DECLARATION}>{element}{array}</rdf:Description>"

    properties = parse_xmp(build_packet(body) + suffix)

    assert properties == {"skydio:Camera/Pitch": ["1"], "skydio:Bands": ["a", "b"]}


@pytest.mark.parametrize(
    "packet",
    [
        'drone-dji:A="1"',
        '<rdf:Description drone-dji:A="1" drone-dji:A="2"/>',
        '<rdf:Description drone-dji:SelfData="R&D <7>\x01"drone-dji:A="1\0"/>',
        '<rdf:Description drone-dji:A="1" drone-dji:B="2',
        "<drone-dji:A>1</drone-dji:A><drone-dji:B>2",
        "<dc:title>unclosed<drone-dji:A>1</drone-dji:A></dc:other>",
        '<?xml version="1.0"?><rdf:Description drone-dji:A="1"/>\0\ufffd',
    ],
)
def test_malformed_packet_keeps_its_complete_properties(packet):
    properties = parse_xmp(packet)

    assert properties["dji:A"] == ["1"]
    assert "dji:B" not in properties


def test_entities_are_not_expanded(tmp_path):
    path = tmp_path / "entity.txt"
    path.write_text("2")
    packet = f'<!DOCTYPE a [<!ENTITY b "1"><!ENTITY c SYSTEM "{path.as_uri()}">]>'

    assert parse_xmp(packet + "<drone:A>&b;&c;</drone:A>") == {"dji:A": ["&b;&c;"]}


def test_parsing_stops_at_nesting_limit():
    packet = "<drone:A>1</drone:A>" + "<a:b>" * 10_000 + "<drone:B>2</drone:B>"

    assert parse_xmp(packet) == {"dji:A": ["1"]}


@given(corrupt_bytes(build_packet('<rdf:Description a:b="1"><a:c>2</a:c>').encode()))
def test_corrupt_packet_has_only_non_empty_values(content):
    assert all(map(all, parse_xmp(content.decode(errors="replace")).values()))


def test_jpeg_xmp_segments_are_joined():
    def build_extension(guid, offset, chunk):
        header = struct.pack(">32sII", guid * 32, 20, offset)
        return b"http://ns.adobe.com/xmp/extension/\0" + header + chunk

    standard_prefix = b"http://ns.adobe.com/xap/1.0/\0"
    payloads = [
        standard_prefix + b'<rdf:Description xmpNote:HasExtendedXMP="%s"/>\0' % (b"A" * 32),
        standard_prefix + b"<drone:A>1</drone:A>",
        build_extension(b"A", 10, b"3</drone:B>"),
        build_extension(b"A", 0, b"<drone:B>2"),
        build_extension(b"B", 0, b"<drone:B>9"),  # left behind by an editor
    ]
    segments = b"".join(struct.pack(">HH", 0xFFE1, len(each) + 2) + each for each in payloads)
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", extra=segments)
    file.seek(0)

    properties = parse_xmp(read_header(file).xmp)

    assert (properties["dji:A"], properties["dji:B"]) == (["1"], ["23"])
