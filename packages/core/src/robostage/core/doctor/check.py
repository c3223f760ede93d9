from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """One line of `robostage doctor`. With a remedy it is printed as a gap: something that the machine lacks."""

    subject: str
    finding: str
    remedy: str = ""

    def __str__(self) -> str:
        line = f"{'gap' if self.remedy else 'ok':4} {self.subject}: {self.finding}"
        return f"{line}\n     {self.remedy}" if self.remedy else line
