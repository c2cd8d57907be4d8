"""Migrate and use the project, on the next of the given ports at each step.  What it prints depends on no id."""

import io
import itertools
import os
import sys

import django
from django.apps import apps
from django.contrib import auth
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.models import Count, Exists, F, OuterRef, Sum, Window
from django.db.models.functions import Rank
from django.utils.module_loading import import_string

ports = itertools.cycle(sys.argv[1:])


def move_on():
    connection.close()
    connection.settings_dict["PORT"] = next(ports)


def manage(*arguments):
    move_on()
    output = io.StringIO()
    call_command(*arguments, stdout=output, no_color=True)
    return output.getvalue()


def show(title, rows):
    move_on()
    print(title, list(rows))


def refused(title, action):
    move_on()
    try:
        with transaction.atomic():
            action()
    except IntegrityError as error:
        print(title, getattr(error.__cause__, "pgcode", "protected"))
    else:
        raise AssertionError(f"{title} was accepted")


def fill_first_version():
    old = MigrationLoader(connection).project_state(("shop", "0001_initial")).apps
    product, order, line = (old.get_model("shop", name).objects for name in ("Product", "Order", "Line"))
    for number, name in enumerate(["ana", "bo", "cy"]):
        move_on()
        user = auth.get_user_model().objects.create_user(name, password=name)
        product.create(name=f"thing {number}", price=number + 1, label=["odd", "even"][number % 2])
        mine = order.create(buyer_id=user.pk)
        line.bulk_create([line.model(order=mine, product=p, quantity=number or None) for p in product.all()])


def use_accounts():
    users = auth.get_user_model().objects
    move_on()
    staff = apps.get_model("auth", "Group").objects.create(name="staff")
    move_on()
    staff.permissions.set(apps.get_model("auth", "Permission").objects.filter(codename__endswith="_product"))
    move_on()
    users.get(username="bo").groups.add(staff)
    show("rights", sorted(auth.authenticate(username="bo", password="bo").get_all_permissions()))
    refused("a taken name", lambda: users.create_user("ana"))

    store = import_string("django.contrib.sessions.backends.db.SessionStore")
    session = store()
    for visit in range(3):
        move_on()
        session = store(session.session_key)
        session[f"visit {visit}"] = len(session.keys())
        session.save()
    show("session", sorted(store(session.session_key).items()))
    session.flush()


def use_shop():
    users = auth.get_user_model().objects
    products, purchases, lines = (apps.get_model("shop", name).objects for name in ("Product", "Purchase", "Line"))

    for _ in range(3):
        move_on()
        with transaction.atomic():
            for product in products.select_for_update().order_by("title")[:2]:
                product.stock = F("stock") + 5
                product.details["seen"] = product.details.get("seen", 0) + 1
                product.save()
            print(products.update_or_create(title="extra", defaults={"price": 9})[1])
    move_on()
    products.bulk_create([products.model(title=t, price=0) for t in ("extra", "free")], ignore_conflicts=True)
    move_on()
    cheap = list(products.filter(price__lt=3))
    for product in cheap:
        product.price *= 2
    products.bulk_update(cheap, ["price"])
    move_on()
    print(purchases.filter(lines__quantity__gt=1).update(state="paid"))

    show("products", products.order_by("title").values_list("title", "price", "stock", "details", "tags__name"))
    show("seen", products.filter(details__seen=3).order_by("title").values_list("title").iterator(chunk_size=1))
    spent = users.annotate(spent=Sum(F("purchase__lines__quantity") * F("purchase__lines__product__stock")))
    show("spent", spent.order_by("username").values_list("username", "spent"))
    ranked = products.annotate(
        sold=Exists(lines.filter(product=OuterRef("pk"))), rank=Window(Rank(), order_by=F("price").asc())
    )
    show("ranked", ranked.order_by("title").values_list("title", "sold", "rank"))
    baskets = purchases.select_related("buyer").prefetch_related("lines__product").order_by("buyer__username")
    show("baskets", [(p.buyer.username, sorted(x.product.title for x in p.lines.all())) for p in baskets])

    refused("a second basket", lambda: purchases.create(buyer=users.get(username="ana")))
    refused("an unknown state", lambda: purchases.update(state="lost"))
    refused("negative stock", lambda: products.update(stock=F("stock") - 1))
    refused("an unknown buyer", lambda: purchases.create(buyer_id=-1))
    refused("a product that was sold", lambda: products.filter(title="thing 0").delete())
    refused("an orphan", lambda: connection.cursor().execute("DELETE FROM shop_purchase"))

    move_on()
    print(sorted(users.filter(username__in=["bo", "cy"]).delete()[1].items()))
    show("left", lines.values_list("product__title").annotate(Count("id")).order_by("product__title"))


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
    django.setup()
    for target in [("auth",), ("sessions",), ("shop", "0001")]:
        print(manage("migrate", *target))
    fill_first_version()
    print(manage("migrate", "shop", "0002"))
    print(manage("migrate"))
    print(manage("makemigrations", "--check", "--dry-run"))
    use_accounts()
    use_shop()

    # A fixture brings its own ids, and then sets the sequences.
    manage("dumpdata", "--output=fixture.json")
    manage("flush", "--no-input")
    show("flushed", auth.get_user_model().objects.all())
    manage("loaddata", "fixture.json", "--exclude=contenttypes", "--exclude=auth.permission", "--exclude=auth.group")
    for name in ["di", "ed", "flo"]:
        move_on()
        auth.get_user_model().objects.create_user(name)
    show("users", auth.get_user_model().objects.order_by("username").values_list("username", "purchase__state"))

    print(manage("migrate", "shop", "zero"))
    print(manage("migrate"))
    print("the end")


main()
