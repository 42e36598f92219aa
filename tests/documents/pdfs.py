"""Write small PDFs."""

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

SCAN = b"q 612 0 0 792 0 0 cm BI /W 2 /H 2 /BPC 8 /CS /G ID abcd EI Q"
"""As a page: a picture and no text."""


def write_pdf(path, *pages, password=None, forms=(), packed=True):
    """A page or a form is text, or drawing commands as bytes. These may draw /Image, and the forms /X0, /X1 and on."""
    writer, objects = PdfWriter(), DictionaryObject()
    font = _names(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    resources = writer._add_object(_names(Font=_names(F1=font), XObject=objects))

    def stream(content, **entries):
        plain = DecodedStreamObject()
        plain.set_data(content if isinstance(content, bytes) else f"BT /F1 12 Tf 72 720 Td ({content}) Tj ET".encode())
        plain.update(_names(**entries))
        return writer._add_object(plain.flate_encode() if packed else plain)

    objects.update(_names(Image=stream(b"abcd", Subtype="/Image")))
    objects.update(
        _names(**{f"X{n}": stream(form, Subtype="/Form", Resources=resources) for n, form in enumerate(forms)})
    )
    contents = {content: stream(content) for content in set(pages)}
    for content in pages:
        writer.add_blank_page(612, 792).update(_names(Resources=resources, Contents=contents[content]))
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(path)
    return path


def _names(**entries):
    named = {key: NameObject(value) if isinstance(value, str) else value for key, value in entries.items()}
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in named.items()})
