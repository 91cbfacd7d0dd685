from django.db import connection, transaction

import pgherald
from shop.models import Order
from shop.orders import place_order

with transaction.atomic():
    place_order()
    assert pgherald.signal(connection, "paid")
    pgherald.publish(connection, "orders", "undone")
    transaction.set_rollback(True)
with transaction.atomic():
    assert pgherald.signal(connection, "paid")
    pgherald.publish(connection, "orders", "100%")
placed = [place_order().pk for _ in range(20)]
assert [order.pk for order in Order.objects.order_by("pk").iterator(chunk_size=3)] == placed
with connection.cursor() as cursor:
    cursor.execute("SELECT count(*) FROM pg_prepared_statements")
    assert cursor.fetchone()[0] > 0
