"""Text for the tests with real servers."""

STORY = (
    "The keeper of the lighthouse, whose name was Marta, kept three goats and a green bicycle. Every morning she "
    "climbed the ninety steps, wiped the lamp, and wrote the weather into a book with a red cover. On Sundays her "
    "brother Tomas rowed over from the village with bread, letters and a can of paraffin. "
)
