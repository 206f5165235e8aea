"""The shop's own tool. A real one would call the order system."""

from reinlog import ToolContext, tool


@tool(idempotent=True)
def place_order(product_code: str, size: str, address: str, context: ToolContext) -> str:
    """Đặt một sản phẩm và giao đến địa chỉ của khách."""
    number = f"DH-{context.idempotency_key[:6].upper()}"  # a retry gets the same number
    context.notes["last_order"] = number
    return f"Đã tạo đơn {number}: {product_code}, cỡ {size}, giao đến {address}."
