from django.conf import settings
from django.db import models


class Tag(models.Model):
    name = models.SlugField(unique=True)


class Product(models.Model):
    title = models.CharField(max_length=200, unique=True)
    price = models.DecimalField(max_digits=10, decimal_places=2)
    stock = models.PositiveIntegerField(default=0)
    details = models.JSONField(default=dict)
    tags = models.ManyToManyField(Tag)

    class Meta:
        indexes = (models.Index(fields=["price"], name="by_price"),)


class Purchase(models.Model):
    buyer = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)
    state = models.CharField(max_length=8, default="open")

    class Meta:
        constraints = (
            models.CheckConstraint(check=models.Q(state__in=["open", "paid"]), name="known_state"),
            models.UniqueConstraint(fields=["buyer"], condition=models.Q(state="open"), name="one_open"),
        )


class Line(models.Model):
    purchase = models.ForeignKey(Purchase, models.CASCADE, related_name="lines")
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.IntegerField()

    class Meta:
        unique_together = (("purchase", "product"),)
