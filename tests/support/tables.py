"""A small graph as tables, and what must be read from them, checked by eye."""

LONG = "1234567890123456789"
EDGES = f"from,to\n007,NAN\nNAN,NA\nNA,{LONG}\nC#,007\n007,NAN\n"
NODES = (
    "id,name,age,income,joined,kind\n"
    "007,Zoë,31,1234.5,2024-01-15,red\n"
    'NAN,"Lee, Al",45,-20.25,2023-02-03,blue\n'
    "NA,Bo,27,0.5,1970-01-02,red\n"
    f"{LONG},Cy,52,7,1969-12-31,\n"
    "C#,Di,38,987.125,2020-12-25,green\n"
)
GRAPH = {
    "ids": ["007", "NAN", "NA", LONG, "C#"],
    "classes": ["blue", "green", "red"],
    "edge_index": [[0, 1, 2, 4, 0], [1, 2, 3, 0, 1]],
    "x": [[31, 1234.5], [45, -20.25], [27, 0.5], [52, 7], [38, 987.125]],
    "y": [2, 0, 2, -1, 1],
    "time": [1705276800, 1675382400, 86400, -86400, 1608854400],
}


def plain(dataset):
    """A homogeneous dataset in the form of `GRAPH`."""
    tensors = {key: value.tolist() for key, value in dataset.data if key != "num_nodes"}
    return {"ids": dataset.node_ids.tolist(), "classes": dataset.class_names, **tensors}


def named_edges(dataset):
    return list(zip(*(dataset.node_ids[end] for end in dataset.data.edge_index), strict=True))
