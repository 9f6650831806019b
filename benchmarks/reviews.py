"""Film reviews for the tuning benchmark, put together from phrases that a language model wrote.

They have no labels: the benchmark measures agreement with the source model.
"""

import random

SUBJECTS = """
the film|this sequel|the script|her debut|the final act|this remake|the documentary|his latest comedy
the whole production|this thriller|the adaptation|the story|this little drama|the picture|the second half
"""

PRAISE = """
is a delight from start to finish|earns every one of its tears|crackles with wit and energy
stays with you for days|is warm, wise and very funny|finds real beauty in ordinary lives
never wastes a scene|is the best thing in cinemas this year|builds to a thrilling climax
treats its audience like adults|is gorgeous to look at and moving to follow|has heart to spare
rewards your patience handsomely|is smarter than it first appears|breathes new life into an old genre
kept me grinning for two hours|is a small, perfectly made gem|handles grief with rare tenderness
moves with confidence and grace|gives its cast the roles of their careers|is tense, lean and satisfying
feels honest in every frame|deserves a far wider audience|turns a simple idea into something wonderful
is hard not to love|works better than anyone expected|is a generous and joyful piece of work
sparkles whenever the leads meet|shows a real gift for comedy|is worth the price of a ticket
"""

BLAME = """
is a chore to sit through|wastes a talented cast|collapses under its own weight|has nothing new to say
is loud, long and empty|mistakes noise for excitement|never finds a reason to exist
drags on without a single laugh|feels assembled by a committee|is forgotten before the credits end
insults the viewer's intelligence|is a muddle of half-finished ideas|runs out of steam after ten minutes
looks cheap and sounds worse|leans on one tired joke|left me checking my watch|is as flat as day-old soda
confuses gloom with depth|lurches from one cliche to the next|is clumsy, smug and dull
squanders a promising premise|rings false throughout|should have stayed on the shelf
makes very little sense|is painfully slow|fails to raise a single scare|buries its actors in bad dialogue
is a cynical grab for money|goes nowhere, and takes its time|is hard to care about
"""

OPENINGS = """
despite a slow start,|for all its flaws,|although the music is lovely,|even with a fine lead performance,
in the end,|to my surprise,|on a second viewing,|whatever the trailer promised,|like the novel before it,
though it is too long,|handsome as it looks,|by any standard,|after all that publicity,
taken on its own terms,
"""


def _phrases(text: str) -> list[str]:
    return text.strip().replace("\n", "|").split("|")


def reviews(count: int, divided: float, link: str = "but", seed: int = 0) -> list[str]:
    """No two are the same. `divided` is the share that both praises and blames, with `link` between."""
    draw, found = random.Random(seed), dict[str, None]()
    verdicts = [_phrases(PRAISE), _phrases(BLAME)]
    while len(found) < count:
        side, kind = draw.randrange(2), draw.random()
        subject, other = draw.sample(_phrases(SUBJECTS), 2)
        text = f"{subject} {draw.choice(verdicts[side])}"
        if kind < divided:
            text = f"{other} {draw.choice(verdicts[1 - side])}, {link} {text}"
        elif kind < divided + 0.5:
            text = f"{draw.choice(_phrases(OPENINGS))} {text}"
        found[f"{text}."] = None
    return list(found)
