"""Changes that move data, and one that runs outside a transaction."""

from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models


def labels_to_tags(apps, schema_editor):
    for product in apps.get_model("shop", "Product").objects.all():
        tag, _ = apps.get_model("shop", "Tag").objects.get_or_create(name=product.label)
        product.tags.add(tag)


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("shop", "0002_reshape"),)
    operations = (
        migrations.RunPython(labels_to_tags, migrations.RunPython.noop, atomic=True),
        migrations.AlterField("Product", "label", models.CharField(max_length=20, default="")),
        migrations.RemoveField("Product", "label"),
        migrations.AlterField("Line", "quantity", models.IntegerField(default=1), preserve_default=False),
        AddIndexConcurrently("Product", models.Index(fields=["price"], name="by_price")),
    )
