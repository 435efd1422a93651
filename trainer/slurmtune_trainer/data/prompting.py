"""How rows are read for a task that samples its own answers, and so needs only their prompts."""

from dataclasses import dataclass

from slurmtune_trainer.data.examples import Json


@dataclass(frozen=True)
class Prompting:
    context: int | None = None
    """The most tokens that the model takes, in a prompt and its answer."""
    columns: frozenset[str] = frozenset()
    """The names that rewards use. A column of such a name is not left out."""
    reads_any_column: bool = False
    """Whether a reward is code, which gets the whole row."""

    def graded_part(self, row: Json) -> Json:
        """The columns that can change a reward."""
        return row if self.reads_any_column else {name: row[name] for name in row if name in self.columns}
