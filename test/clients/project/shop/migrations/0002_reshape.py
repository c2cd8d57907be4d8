"""Changes to tables that have rows on every node."""

from django.db import migrations, models


def wide_key(model):
    field = models.BigAutoField(primary_key=True, auto_created=True, serialize=False, verbose_name="ID")
    return migrations.AlterField(model, "id", field)


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_initial"),)
    operations = (
        migrations.RenameModel("Order", "Purchase"),
        migrations.RenameField("Line", "order", "purchase"),
        migrations.RenameField("Product", "name", "title"),
        migrations.AlterField("Product", "title", models.CharField(max_length=200, unique=True)),
        migrations.AlterField("Product", "price", models.DecimalField(max_digits=10, decimal_places=2)),
        migrations.AddField("Product", "stock", models.PositiveIntegerField(default=0)),
        migrations.AddField("Product", "details", models.JSONField(default=dict)),
        migrations.AddField("Purchase", "state", models.CharField(max_length=8, default="open")),
        migrations.AddConstraint(
            "Purchase", models.CheckConstraint(check=models.Q(state__in=["open", "paid"]), name="known_state")
        ),
        migrations.AddConstraint(
            "Purchase", models.UniqueConstraint(fields=["buyer"], condition=models.Q(state="open"), name="one_open")
        ),
        migrations.AlterUniqueTogether("Line", {("purchase", "product")}),
        wide_key("Product"),
        wide_key("Purchase"),
        wide_key("Line"),
        migrations.CreateModel(
            "Tag",
            [
                ("id", models.BigAutoField(primary_key=True, auto_created=True, serialize=False, verbose_name="ID")),
                ("name", models.SlugField(unique=True)),
            ],
        ),
        migrations.AddField("Product", "tags", models.ManyToManyField("shop.Tag")),
    )
