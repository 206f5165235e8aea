"""The invoice's shape, and the one tool."""

from datetime import date

from pydantic import BaseModel, Field, model_validator

from reinlog import ToolError, tool

SUPPLIERS = {"0312345678": "Công ty TNHH Giấy Ví Dụ"}


class Line(BaseModel):
    description: str
    quantity: int = Field(gt=0)
    unit_price: int = Field(ge=0, description="In đồng")


class Invoice(BaseModel):
    number: str
    issued: date
    supplier: str
    tax_code: str | None = Field(description="Null if the invoice shows none")
    lines: list[Line] = Field(min_length=1)
    vat: int
    total: int

    @model_validator(mode="after")
    def adds_up(self) -> "Invoice":
        expected = sum(line.quantity * line.unit_price for line in self.lines) + self.vat
        if self.total != expected:
            raise ValueError(f"the lines and VAT come to {expected}, not {self.total}; read the figures again")
        return self


@tool(read_only=True)
def find_supplier(tax_code: str) -> str:
    """Look up a supplier's registered name."""
    if tax_code not in SUPPLIERS:
        raise ToolError("missing field: tax_code")
    return SUPPLIERS[tax_code]
