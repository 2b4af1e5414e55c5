"""The string formats of JSON Schema that Baton knows. Any other format is only an annotation."""

# The year 0000 and the leap second :60 are left out. RFC 3339 allows them, but the date types of
# most languages reject them, and so do most validators.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HH_MM = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HH_MM}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{_HH_MM})"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]{1,4}"

# Hyphens as the third and fourth character mean Punycode, which a regex cannot validate.
# These match the first or last character of a host name's label, and a character between those.
_END, _INNER = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
_LABEL = (
    f"{_END}(?:{_INNER}{{0,2}}{_END}|{_INNER}(?:{_END}{_INNER}|-{_END}){_INNER}{{0,58}}{_END})?"
)
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"


def _ipv6() -> str:
    """Returns the regex for an IPv6 address.

    `::` stands for at least one of the eight groups, and the last two may be an IPv4 address.
    """
    forms = [f"(?:{_HEX}:){{7}}{_HEX}", f"(?:{_HEX}:){{6}}{_IPV4}"]
    for before in range(8):
        after, endings = 7 - before, []
        if after >= 1:
            endings.append(f"(?:{_HEX}:){{0,{after - 1}}}{_HEX}")
        if after >= 2:
            endings.append(f"(?:{_HEX}:){{0,{after - 2}}}{_IPV4}")
        head = f"(?:{_HEX}:){{{before}}}:" if before else "::"
        forms.append(f"{head}(?:{'|'.join(endings)})?" if endings else head)
    return "|".join(forms)


# These replace llguidance's own regexes, most of which are not exact.
FORMAT_REGEXES = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "ipv6": f"^(?:{_ipv6()})$",
    "hostname": f"^{_HOSTNAME}$",
    "uuid": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}
# llguidance has these formats only for JSON strings. An unescaped argument needs a regex instead.
_WORD = "[a-zA-Z0-9_+-]+"
_URI_CHAR = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@/-]|%[0-9a-fA-F]{2})"
_AUTHORITY = r"//[a-zA-Z0-9._~-]*(?::[0-9]+)?"
_URI_PATH = f"{_AUTHORITY}(?:/{_URI_CHAR}*)?|/?[a-zA-Z0-9._~+-]{_URI_CHAR}*"
_CLOCK = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_CALENDAR = "[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D"
RAW_FORMAT_REGEXES = {
    "duration": f"^P(?:(?:{_CALENDAR})(?:{_CLOCK})?|{_CLOCK}|[0-9]+W)$",
    "email": rf"^{_WORD}(?:\.{_WORD})*@{_HOSTNAME}$",
    "ipv4": f"^{_IPV4}$",
    "uri": rf"^[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_URI_PATH})(?:\?{_URI_CHAR}*)?(?:#{_URI_CHAR}*)?$",
}
MAX_HOSTNAME_CHARS = 253
ENFORCED_FORMATS = {*FORMAT_REGEXES, "duration", "email", "ipv4", "uri"}

# The regexes of these formats allow too much, so the finished answer is checked.
_URI_CHARS = r"(?:[a-zA-Z0-9._~:/?#\[\]@!$&'()*+,;=\-]|%[0-9a-fA-F]{2})"
_IRI_CHARS = rf"(?:{_URI_CHARS}|[^\x00-\x7f])"
_POINTER = "(?:/(?:[^~]|~[01])*)?"
CHECKED_FORMATS = {
    "uri-reference": f"^{_URI_CHARS}*$",
    "uri-template": "^[^ ]*$",
    "iri": rf"^[a-zA-Z][a-zA-Z0-9+.\-]*:{_IRI_CHARS}*$",
    "iri-reference": f"^{_IRI_CHARS}*$",
    "idn-email": "^.+@[^@ ]+$",
    "idn-hostname": r"^(?:[a-zA-Z0-9.\-]|[^\x00-\x7f])+$",
    "json-pointer": f"^{_POINTER}$",
    "relative-json-pointer": f"^(?:0|[1-9][0-9]*)(?:#|{_POINTER})$",
    "regex": r"^[\s\S]*$",
}
