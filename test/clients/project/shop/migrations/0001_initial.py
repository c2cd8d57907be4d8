from django.conf import settings
from django.db import migrations, models


def key():
    return ("id", models.AutoField(primary_key=True, auto_created=True, serialize=False, verbose_name="ID"))


class Migration(migrations.Migration):
    initial = True
    dependencies = (migrations.swappable_dependency(settings.AUTH_USER_MODEL),)
    operations = (
        migrations.CreateModel(
            "Product",
            [
                key(),
                ("name", models.CharField(max_length=20)),
                ("price", models.IntegerField()),
                ("label", models.CharField(max_length=20)),
            ],
        ),
        migrations.CreateModel(
            "Order", [key(), ("buyer", models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE))]
        ),
        migrations.CreateModel(
            "Line",
            [
                key(),
                ("order", models.ForeignKey("shop.Order", models.CASCADE, related_name="lines")),
                ("product", models.ForeignKey("shop.Product", models.PROTECT)),
                ("quantity", models.IntegerField(null=True)),
            ],
        ),
    )
