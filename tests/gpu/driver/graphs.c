/* Graphs: their capture, and their launch. One that is destroyed while it is queued still runs. */
#include "streams.h"

struct CUgraphExec_st {
    int gpu;
    task_list nodes;
};

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require(!stream->capturing && mode != CU_STREAM_CAPTURE_MODE_GLOBAL,
            "a capture is the stream's only one, and forbids other threads nothing");
    stream->capturing = make_object(sizeof *stream->capturing);
    return leave(CUDA_SUCCESS);
}

bool is_capturing(CUstream stream) {
    return stream->capturing != NULL;
}

void capture_node(CUstream stream, graph_node *node) {
    require_own(stream);
    node->holders = 1;
    queue(stream, (task){.kind = NODE, .to = node});
}

static void free_graph(void *graph, task_list *nodes) {
    for (; nodes->first; remove_first(nodes)) {
        graph_node *node = nodes->first->to;
        if (nodes->first->kind == NODE && --node->holders == 0)
            node->destroy(node);
    }
    free_object(graph);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    CUresult fate = enter(false);
    if (!stream->capturing)
        return leave(CUDA_ERROR_ILLEGAL_STATE);
    *graph = fate == CUDA_SUCCESS ? stream->capturing : NULL;
    if (!*graph)
        free_graph(stream->capturing, &stream->capturing->nodes);
    stream->capturing = NULL;
    return leave(fate);
}

CUresult cuGraphInstantiate(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    ENTER_OR_FAIL(false);
    require(graph && flags == 0, "a graph is instantiated plainly");
    *made = make_object(sizeof **made);
    (*made)->gpu = current_gpu();
    for (const task *each = graph->nodes.first; each; each = each->next) {
        append(&(*made)->nodes, *each);
        if (each->kind == NODE)
            ((graph_node *)each->to)->holders++;
    }
    counts.graphs_made++;
    return leave(CUDA_SUCCESS);
}

CUresult cuGraphDestroy(CUgraph graph) {
    CUresult fate = enter(false);
    free_graph(graph, &graph->nodes);
    return leave(fate);
}

CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require(graph->gpu == stream->gpu, "a graph goes to its own GPU");
    return leave(CUDA_SUCCESS);
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    ENTER_OR_FAIL(false);
    require_own(stream);
    require(graph && graph->gpu == stream->gpu, "a graph runs on its own GPU");
    const task *earlier = stream->waiting.first;
    while (earlier && earlier->kind != GRAPH_END)
        earlier = earlier->next;
    counts.graph_runs_ahead += earlier != NULL;
    for (const task *each = graph->nodes.first; each; each = each->next)
        if (each->kind == NODE)
            ((graph_node *)each->to)->launch(each->to, stream);
        else
            queue(stream, *each);
    queue(stream, (task){.kind = GRAPH_END});
    counts.graph_runs++;
    return leave(CUDA_SUCCESS);
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    CUresult fate = enter(false);
    free_graph(graph, &graph->nodes);
    return leave(fate);
}
