"""An aggregation pipeline as one query.

Each stage selects from the one before.  SQL promises no order across
subqueries, so the order travels with the documents, as further columns.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._failures import Code, failure
from ._names import literal
from ._query import Document, Query, check_path, key_of, sort_key

MOST_STAGES = 1000
LARGEST_COUNT = 2**63 - 1

ACCUMULATORS = {
    "$sum": "doc_sum",
    "$avg": "doc_avg",
    "$min": "doc_min",
    "$max": "doc_max",
    "$first": "doc_first",
    "$last": "doc_last",
    "$push": "doc_push",
    "$addToSet": "doc_add_to_set",
}
ORDERED_ACCUMULATORS = ("$first", "$last", "$push")


def compile_pipeline(query: Query, table: str, stages: Sequence[Document]) -> str:
    if len(stages) > MOST_STAGES:
        raise failure(7749501, f"a pipeline can have at most {MOST_STAGES} stages")
    query.reusable = False
    pipeline = Pipeline(query, table)
    for stage in stages:
        if not isinstance(stage, Mapping):
            raise TypeError("each stage of a pipeline must be a mapping")
        if len(stage) != 1:
            raise failure(40323, "a stage must have exactly one field")
        [(name, argument)] = stage.items()
        if name not in STAGES:
            raise failure(40324, f"tippy has no stage {name!r}; it has {', '.join(STAGES)}")
        STAGES[name](pipeline, argument)

    # The planner checks each call, and then drops this condition.  It would drop a stage's unused result unchecked.
    checks = "".join(f"{call} IS NULL OR " for call in pipeline.calls)
    return f"SELECT tippy.doc_to_bson(doc) FROM {pipeline.source} WHERE {checks} true {pipeline.order_by()}"


class Pipeline:
    def __init__(self, query: Query, table: str) -> None:
        self.query = query
        self.source = table
        self.order = [("id", False)]  # columns, and whether each is descending
        self.stored = True  # the documents are still the table's, so its indexes apply
        self.group_fields: list[str] = []  # of an _id that $group built, in the order that jsonb forgets
        self.calls: list[str] = []  # those with expressions, which may be faulty
        self._columns = 0

    def order_by(self) -> str:
        terms = [column + " DESC" * descending for column, descending in self.order]
        return f"ORDER BY {', '.join(terms)}" if terms else ""

    def _new_column(self) -> str:
        self._columns += 1
        return f"key{self._columns}"

    def _select(self, document: str = "doc", rest: str = "", added: Sequence[str] = ()) -> None:
        columns = [f"{document} AS doc", *(column for column, _ in self.order), *added]

        # OFFSET keeps the planner from running a later stage on documents that an earlier one leaves out.
        fence = "" if self.stored or "OFFSET" in rest else "OFFSET 0"
        self.source = f"(SELECT {', '.join(columns)} FROM {self.source} {rest} {fence}) AS stage"

    def match(self, filter: Any) -> None:
        require_document("$match", filter, 15959)
        if self.stored and ("id", False) in self.order:
            self._select(rest=self.query.where(filter))
        else:
            self._select(rest=f"WHERE tippy.doc_match(doc, {self.query.document(filter)})")

    def project(self, fields: Any) -> None:
        require_document("$project", fields, 15969)
        if not fields:
            raise failure(51272, "$project needs at least one field")
        self._rewrite("doc_reshape", fields)

    def add_fields(self, fields: Any) -> None:
        require_document("$addFields", fields, 40272)
        self._rewrite("doc_add_fields", fields)

    def unset(self, paths: Any) -> None:
        paths = [paths] if isinstance(paths, str) else paths
        if not isinstance(paths, list | tuple) or not paths or not all(isinstance(path, str) for path in paths):
            raise failure(31002, "$unset takes a path or a list of paths")
        self._rewrite("doc_reshape", dict.fromkeys(paths, 0))

    def _rewrite(self, function: str, fields: Document) -> None:
        self.stored = False
        if fields.get("_id", 1) != 1:
            self.group_fields = []
        self.calls.append(f"tippy.{function}(doc, {self.query.document(fields)})")
        self._select(self.calls[-1])

    def sort(self, keys: Any) -> None:
        require_document("$sort", keys, 15973)
        if not keys:
            raise failure(15976, "$sort needs at least one field")
        order, added = [], []
        for path, descending in (sort_key(*key) for key in keys.items()):
            if path == "_id" and self.stored:
                order.append(("id", descending))
                break
            parts = [f"doc -> '_id' -> {literal(name)}" for name in self.group_fields if path == "_id"]
            whole_values = [f"tippy.doc_value_key(coalesce({part}, 'null'))" for part in parts]
            for key in whole_values or [key_of(path, descending)]:
                order.append((self._new_column(), descending))
                added.append(f"{key} AS {order[-1][0]}")
        self._select(added=added)
        self.order = order + [term for term in self.order if term[0] not in dict(order)]

    def limit(self, number: Any) -> None:
        if (number := whole_number("$limit", number, 5107201)) == 0:
            raise failure(15958, "$limit must be positive")
        self._select(rest=f"{self.order_by()} LIMIT {number} OFFSET 0")

    def skip(self, number: Any) -> None:
        self._select(rest=f"{self.order_by()} OFFSET {whole_number('$skip', number, 5107200)}")

    def unwind(self, argument: Any) -> None:
        if not isinstance(argument, str | Mapping):
            raise failure(15981, "$unwind takes a path or a document")
        options = {"path": argument} if isinstance(argument, str) else dict(argument)
        path = options.pop("path", "")
        preserve = options.pop("preserveNullAndEmptyArrays", False)
        index = options.pop("includeArrayIndex", None)
        for faulty, code, message in [
            (not isinstance(path, str), 28808, "the path of $unwind must be a string"),
            (not isinstance(preserve, bool), 28809, "preserveNullAndEmptyArrays must be true or false"),
            (index == "" or not isinstance(index, str | None), 28810, "includeArrayIndex must be a field's name"),
            (str(index).startswith("$"), 28822, "includeArrayIndex cannot start with '$'"),
            (options, 28811, f"$unwind has no option {', '.join(options)}"),
            (not path, 28812, "$unwind needs a path"),
            (not str(path).startswith("$"), 28818, "the path of $unwind must start with '$'"),
        ]:
            if faulty:
                raise failure(code, message)
        check_path(path[1:])
        if index:
            check_path(index)
        self.stored = False
        position = self._new_column()
        elements = f"tippy.doc_unwind(doc, {literal(path[1:])}, {preserve}, {literal(index or '')})"
        self._select("element", f", {elements} WITH ORDINALITY AS elements (element, {position})", [position])
        self.order.append((position, False))

    def count(self, name: Any) -> None:
        if not isinstance(name, str) or not name:
            raise failure(40157 if name == "" else 40156, "$count takes a field's name")
        check_name(name, 40158, 40160)
        self.stored, self.order, self.group_fields = False, [], []
        self._select(f"jsonb_build_object({literal(name)}, count(*))", "HAVING count(*) > 0")

    def group(self, fields: Any) -> None:
        require_document("$group", fields, 15947)
        if "_id" not in fields:
            raise failure(15955, "$group needs an _id")
        by = fields["_id"]
        names = [name for name in by if not name.startswith("$")] if isinstance(by, Mapping) else []

        # MongoDB takes a lone missing key for null, even inside a document.
        if len(names) == 1 and len(by) == 1:
            by = {names[0]: {"$ifNull": [by[names[0]], None]}}
        key = f"coalesce({self._evaluate(by)}, 'null')"
        members = [f"jsonb_build_object('_id', tippy.doc_first({key}))"]
        for name, accumulator in fields.items():
            if name != "_id":
                check_name(name, 40236, 40235)
                members.append(f"jsonb_build_object({literal(name)}, {self._accumulate(name, accumulator)})")
        column = self._new_column()
        self.stored, self.order = False, []
        self._select(" || ".join(members), f"GROUP BY {column}", [f"tippy.doc_value_key({key}) AS {column}"])
        self.order = [(column, False)]
        self.group_fields = names

    def _accumulate(self, name: str, accumulator: Any) -> str:
        if not isinstance(accumulator, Mapping) or not str(next(iter(accumulator), "")).startswith("$"):
            raise failure(40234, f"the field {name!r} of $group must be an accumulator")
        if len(accumulator) > 1:
            raise failure(40238, f"the field {name!r} of $group has more than one accumulator")
        [(operator, expression)] = accumulator.items()
        if isinstance(expression, list | tuple):
            raise failure(40237, f"{operator} takes one expression in $group")
        if operator == "$count":
            if expression != {}:
                raise failure(Code.TypeMismatch, "$count takes an empty document in $group")
            return "count(*)"
        if operator not in ACCUMULATORS:
            raise failure(15952, f"tippy has no accumulator {operator!r}; it has $count, {', '.join(ACCUMULATORS)}")
        order = self.order_by() if operator in ORDERED_ACCUMULATORS else ""
        return f"tippy.{ACCUMULATORS[operator]}({self._evaluate(expression)} {order})"

    def _evaluate(self, expression: Any) -> str:
        self.calls.append(f"tippy.doc_eval(doc, {self.query.value(expression)})")
        return self.calls[-1]


STAGES: dict[str, Callable[[Pipeline, Any], None]] = {
    "$match": Pipeline.match,
    "$project": Pipeline.project,
    "$addFields": Pipeline.add_fields,
    "$set": Pipeline.add_fields,
    "$unset": Pipeline.unset,
    "$group": Pipeline.group,
    "$sort": Pipeline.sort,
    "$limit": Pipeline.limit,
    "$skip": Pipeline.skip,
    "$unwind": Pipeline.unwind,
    "$count": Pipeline.count,
}


def require_document(stage: str, argument: Any, code: int) -> None:
    if not isinstance(argument, Mapping):
        raise failure(code, f"{stage} takes a document")


def whole_number(stage: str, number: Any, code: int) -> int:
    if (
        isinstance(number, bool)
        or not isinstance(number, int | float)
        or not 0 <= number <= LARGEST_COUNT
        or number % 1
    ):
        raise failure(code, f"{stage} takes a whole number that is not negative")
    return int(number)


def check_name(name: str, dollar_code: int, dot_code: int) -> None:
    if name.startswith("$") or "." in name:
        raise failure(dot_code if "." in name else dollar_code, f"the name {name!r} starts with '$' or contains '.'")
    check_path(name)
