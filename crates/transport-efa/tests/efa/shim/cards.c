/* The part of shim.c that plays EFA at its worst: small limits that are enforced, no use of a wait object, writes that
 * wait and leave in any order, and FI_EAGAIN at random. Only one thread uses an endpoint at a time. */

enum { LARGEST_WRITE = 48 << 10, TRANSMIT_QUEUE = 64, RECEIVE_QUEUE = 16 };

struct write {
    struct iovec from;
    struct fi_rma_iov to;
    struct fi_msg_rma message;
    void *descriptor;
    uint64_t flags;
};
struct queue {
    struct fi_ops_cq ops, *real;
    struct endpoint *endpoint;
    size_t size, count;
    struct fi_cq_data_entry entries[TRANSMIT_QUEUE + 1];
};
struct events {
    struct fid_eq object;
    int is_bound, error;
};
struct endpoint {
    struct fi_ops fid, *real;
    struct fi_ops_rma rma, *real_rma;
    struct fid_ep *object;
    struct domain *domain;
    struct fi_ops_cm cm, *real_cm;
    struct queue *queue;
    struct events *events;
    int is_enabled, can_receive, registrations, closes;
    unsigned seed;
    size_t in_flight, held;
    struct write writes[TRANSMIT_QUEUE];
};

static struct fi_info *_Atomic under_cards;

/* The cards are plugged into the interface that FI_TCP_IFACE names, or else into loopback. */
static int find_address(char address[INET_ADDRSTRLEN]) {
    const char *name = getenv("FI_TCP_IFACE") ?: "lo", *found = NULL;
    struct ifaddrs *all;
    if (getifaddrs(&all)) return 0;
    for (struct ifaddrs *each = all; each && !found; each = each->ifa_next)
        if (each->ifa_addr && each->ifa_addr->sa_family == AF_INET && !strcmp(each->ifa_name, name))
            found = inet_ntop(AF_INET, &((struct sockaddr_in *)each->ifa_addr)->sin_addr, address, INET_ADDRSTRLEN);
    freeifaddrs(all);
    return found != NULL;
}

static int list_cards(uint32_t version, const struct fi_info *hints, struct fi_info **info) {
    static struct fi_bus_attr buses[CARDS + 1];
    static struct fid_nic nics[CARDS + 1];
    if (strcmp(hints->fabric_attr->prov_name, "efa") || hints->domain_attr->cq_data_size > 4 ||
        hints->caps & (FI_HMEM | FI_FENCE | FI_RMA_EVENT) || hints->tx_attr->msg_order)
        return -FI_ENODATA;
    if ((hints->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) != FI_REMOTE_COMM)
        return violation("hints that would open an inner shm domain");
    if (!hints->tx_attr->size || !hints->rx_attr->size) return violation("hints that would pin 110 MB for an endpoint");
    char address[INET_ADDRSTRLEN];
    if (!find_address(address)) return -FI_ENODATA;
    struct fi_info *found;
    int result = ask_tcp(version, address, FI_SOURCE, hints, &found);
    if (result) return result;
    if (!__sync_bool_compare_and_swap(&under_cards, NULL, found)) fi_freeinfo(found);
    for (int card = 0; card < CARDS; card++, info = &(*info)->next) {
        char name[32];
        snprintf(name, sizeof name, "card%d-rdm", card);
        buses[card] = (struct fi_bus_attr){FI_BUS_PCI, {{.bus_id = card}}};
        nics[card].bus_attr = &buses[card];
        struct fi_info *entry = *info = fi_dupinfo(under_cards);
        rename_to(&entry->fabric_attr->prov_name, "efa");
        rename_to(&entry->domain_attr->name, name);
        entry->nic = &nics[card];
        entry->addr_format = FI_ADDR_EFA;
        entry->mode = hints->mode & FI_CONTEXT;
        entry->domain_attr->cq_data_size = 4;
        entry->ep_attr->max_msg_size = LARGEST_WRITE;
        entry->tx_attr->iov_limit = entry->tx_attr->rma_iov_limit = 1;
        entry->tx_attr->size = TRANSMIT_QUEUE;
        entry->rx_attr->size = RECEIVE_QUEUE;
    }
    return 0;
}

static ssize_t hold_write(struct fid_ep *object, const struct fi_msg_rma *message, uint64_t flags) {
    struct endpoint *endpoint = OUTER(object->rma, endpoint, rma);
    if (message->iov_count != 1 || message->rma_iov_count != 1) return violation("too many pieces");
    struct iovec from = *message->msg_iov;
    struct mr *mr = message->desc ? *message->desc : NULL;
    if (from.iov_len > LARGEST_WRITE) return violation("too large a write");
    if (message->data >> 32) return violation("more than 4 bytes of completion data");
    if (endpoint->domain->endpoints_ever > 1 && fi_version() < FI_VERSION(2, 2))
        return violation("a sender shares its domain");
    if (flags & FI_FENCE) return violation("a fence");
    if (!mr || mr->domain != endpoint->domain || !(mr->access & FI_WRITE) || from.iov_base < mr->range.iov_base ||
        from.iov_base + from.iov_len > mr->range.iov_base + mr->range.iov_len)
        return violation("a write without the descriptor of its source");
    if (BINDS && mr->endpoint != &object->fid) return violation("a source that is bound elsewhere");
    for (size_t index = 0; index < endpoint->held; index++)
        if (endpoint->writes[index].message.context == message->context) return violation("a context in use");
    if (ISOLATED && endpoint->domain->card == 0) return endpoint->events->error = FI_EHOSTUNREACH, -FI_EAGAIN;
    if (endpoint->in_flight == TRANSMIT_QUEUE || rand_r(&endpoint->seed) % 8 == 0) return refused++, -FI_EAGAIN;

    memset(message->context, 0xff, sizeof(struct fi_context));
    endpoint->writes[endpoint->held++] = (struct write){from, *message->rma_iov, *message, mr->descriptor, flags};
    endpoint->in_flight++;
    bytes_by_card[endpoint->domain->card] += from.iov_len;
    return 0;
}

/* Passes on some of the held writes, picked at random. */
static ssize_t release_writes(struct endpoint *endpoint) {
    while (endpoint && endpoint->held && rand_r(&endpoint->seed) % 8) {
        size_t index = rand_r(&endpoint->seed) % endpoint->held;
        struct write *write = &endpoint->writes[index];
        struct fi_msg_rma message = write->message;
        message.msg_iov = &write->from, message.rma_iov = &write->to, message.desc = &write->descriptor;
        ssize_t result = endpoint->real_rma->writemsg(endpoint->object, &message, write->flags);
        if (result) return result == -FI_EAGAIN ? 0 : result;
        memmove(write, write + 1, (--endpoint->held - index) * sizeof *write);
        reordered += index > 0;
    }
    return 0;
}

/* All that has ended enters the queue at once, as a card would put it there. */
static ssize_t queue_read(struct fid_cq *object, void *out, size_t room) {
    struct queue *queue = OUTER(object->ops, queue, ops);
    if (queue->endpoint) queue->endpoint->can_receive = queue->endpoint->is_enabled;
    ssize_t result = release_writes(queue->endpoint);
    if (result) return result;
    while ((result = queue->real->read(object, &queue->entries[queue->count], 1)) == 1)
        if (++queue->count > queue->size) return queue->count = 0, violation("a queue overran"), -FI_EOVERRUN;
    size_t count = queue->count < room ? queue->count : room;
    for (size_t index = 0; index < count; index++)
        queue->endpoint->in_flight -= !(queue->entries[index].flags & FI_REMOTE_WRITE);
    memcpy(out, queue->entries, count * sizeof *queue->entries);
    memmove(queue->entries, queue->entries + count, (queue->count -= count) * sizeof *queue->entries);
    return count ? (ssize_t)count : result;
}

static int queue_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context) {
    if (attr->wait_obj != FI_WAIT_NONE) return violation("a wait object, which would stay readable for good");
    struct fi_cq_attr roomy = {.format = attr->format};
    int result = OUTER(domain->ops, domain, ops)->real->cq_open(domain, &roomy, out, context);
    if (result) return result;
    struct queue *queue = malloc(sizeof *queue);
    size_t size = attr->size < TRANSMIT_QUEUE ? attr->size : TRANSMIT_QUEUE;
    *queue = (struct queue){*(*out)->ops, (*out)->ops, NULL, size};
    queue->ops.read = queue_read;
    (*out)->ops = &queue->ops;
    free_on_close(&(*out)->fid, queue);
    return 0;
}

static ssize_t events_read(struct fid_eq *object, uint32_t *kind, void *out, size_t room, uint64_t flags) {
    return ((struct events *)object)->error ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t events_read_error(struct fid_eq *object, struct fi_eq_err_entry *out, uint64_t flags) {
    struct events *events = (struct events *)object;
    if (!events->error) return -FI_EAGAIN;
    *out = (struct fi_eq_err_entry){.err = events->error, .prov_errno = 15};
    events->error = 0;
    return sizeof *out;
}

static int events_close(struct fid *fid) {
    if (((struct events *)fid)->is_bound) return violation("an event queue is closed before its endpoint");
    free(fid);
    return 0;
}

/* The real provider never sees it. */
static int events_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **out, void *context) {
    static struct fi_ops fid = {sizeof fid, events_close};
    static struct fi_ops_eq ops = {sizeof ops, events_read, events_read_error};
    if (attr->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
    struct events *events = malloc(sizeof *events);
    *events = (struct events){{{FI_CLASS_EQ, context, &fid}, &ops}};
    *out = &events->object;
    return 0;
}

static int endpoint_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    struct endpoint *endpoint = OUTER(fid->ops, endpoint, fid);
    if (other->fclass == FI_CLASS_EQ) {
        endpoint->events = (struct events *)other;
        return endpoint->events->is_bound++ ? violation("an event queue is shared") : 0;
    }
    if (other->fclass == FI_CLASS_CQ) {
        endpoint->queue = OUTER(((struct fid_cq *)other)->ops, queue, ops);
        endpoint->queue->endpoint = endpoint;
    }
    return endpoint->real->bind(fid, other, flags);
}

static int endpoint_control(struct fid *fid, int command, void *argument) {
    struct endpoint *endpoint = OUTER(fid->ops, endpoint, fid);
    if (command == FI_ENABLE && !endpoint->events) return violation("an endpoint without an event queue");
    endpoint->is_enabled |= command == FI_ENABLE;
    return endpoint->real->control(fid, command, argument);
}

static int endpoint_name(struct fid *fid, void *name, size_t *len) {
    struct endpoint *endpoint = OUTER(fid->ops, endpoint, fid);
    if (!endpoint->can_receive) return violation("an endpoint is named before its first poll");
    return endpoint->real_cm->getname(fid, name, len);
}

static int endpoint_close(struct fid *fid) {
    struct endpoint *endpoint = OUTER(fid->ops, endpoint, fid);
    if (endpoint->queue) endpoint->queue->endpoint = NULL;
    if (endpoint->events) endpoint->events->is_bound = 0;
    if (STUCK) return fail_to_close(&endpoint->closes);
    if (endpoint->registrations) return violation("an endpoint is closed before its registrations");
    fid->ops = endpoint->real;
    free(endpoint);
    return fi_close(fid);
}

static void make_card_endpoint(struct fid_ep *object, struct domain *domain) {
    struct endpoint *endpoint = malloc(sizeof *endpoint);
    *endpoint = (struct endpoint){*object->fid.ops, object->fid.ops, *object->rma, object->rma, object, domain,
                                  *object->cm, object->cm};
    endpoint->fid.bind = endpoint_bind, endpoint->fid.control = endpoint_control, endpoint->fid.close = endpoint_close;
    endpoint->rma.writemsg = hold_write, endpoint->cm.getname = endpoint_name;
    domain->endpoints_ever++;
    object->fid.ops = &endpoint->fid, object->rma = &endpoint->rma, object->cm = &endpoint->cm;
}
