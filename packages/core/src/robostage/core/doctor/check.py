from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """One finding. It is a gap if it has a remedy."""

    subject: str
    finding: str
    remedy: str = ""

    def __str__(self) -> str:
        line = f"{'gap' if self.remedy else 'ok':4} {self.subject}: {self.finding}"
        return f"{line}\n     {self.remedy}" if self.remedy else line
