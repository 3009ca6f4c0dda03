"""What the simulated model can say. Each entry is one token, wherever it stands."""

_WORDS = """
the a of to and in on at by for with from over under past near then when while until each every
boat ship mast sail rope line deck keel hull stern bow helm tiller boom cleat winch anchor chain
wind tide wave swell storm calm fog rain cloud sun moon star dawn dusk night day north south east
west port coast shore reef bay cape island buoy chart course watch crew pilot mate cook cargo
holds turns runs rises falls drifts leans pulls eases keeps finds leaves meets clears rounds
steady slow swift cold warm dark bright deep high low heavy light taut slack safe far old new
"""
WORDS = tuple(_WORDS.split())
_CODE = (" def", " return", " if", " else", " =", " +", " {", " }", "(", ")", ":", ";", '"', "\\")
_OTHER = (*"海风船帆港潮星夜", " ⛵", " 🌊", "🧭", "🐋", " é", " 7", " 4")
_PAUSES = (",", ".") * 5 + ("\n",) * 5 + ("\n\n",) * 3


def _spread(common: tuple[str, ...], rare: tuple[str, ...]) -> tuple[str, ...]:
    """Interleave the two, so that a token's rivals are not all of its own sort."""
    places = [(i / len(group), t) for group in (common, rare) for i, t in enumerate(group)]
    return tuple(token for _, token in sorted(places))


LINE_STARTS = tuple(word.capitalize() for word in WORDS)
IN_LINE = _spread(tuple(f" {word}" for word in WORDS), _spread(_CODE + _OTHER, _PAUSES))
# A bare prompt has no turn marker, so its answer opens with a word that is said nowhere else.
OPENER = " Ahoy"
SPOKEN = frozenset((*LINE_STARTS, *IN_LINE, OPENER))
