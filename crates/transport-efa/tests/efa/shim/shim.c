/* A libfabric.so.1 that stands in front of the real one, and makes its tcp provider look like another.
 *
 * It always addresses memory virtually, with the provider's keys. Macros choose the rest:
 *   CARDS=n    it is provider "efa" with n PCI cards, and behaves as cards.c says
 *   BINDS      registrations work only once they are bound to a card's endpoint, and close before it
 *   PINS=n     it registers at most n bytes at once
 *   ISOLATED   its first card reaches no peer, and says so in the event queue
 *   STUCK      closing a registration or a card's endpoint fails, and must not be tried again
 *   FORKS=n    its libibverbs says n of its support for forks: 0 is disabled, and 2 unneeded
 *   VERSION=n  it claims to be version 1.n, or with MAJOR=m version m.n
 *
 * An object is the real one with other tables of operations, which live in a struct with our state. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <ifaddrs.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef CARDS
#define CARDS 0
#endif
#ifndef BINDS
#define BINDS 0
#endif
#ifndef ISOLATED
#define ISOLATED 0
#endif
#ifndef STUCK
#define STUCK 0
#endif
#ifndef MAJOR
#define MAJOR 1
#endif
#ifndef PINS
#define PINS (1L << 30)
#endif

#define MODES                                                                                   \
    (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | (CARDS ? FI_MR_LOCAL : 0) | \
     (BINDS ? FI_MR_ENDPOINT : 0))
#define REAL(name, version) ((__typeof__(name) *)dlvsym(real, #name, "FABRIC_" version))
#define OUTER(table, type, member) ((struct type *)((char *)(table) - offsetof(struct type, member)))

/* The tests read these. */
atomic_long violations, reordered, refused, registered, ever_registered, failed_closes, bytes_by_card[8];

struct fabric {
    struct fi_ops_fabric ops, *real;
};
struct domain {
    struct fi_ops_domain ops, *real;
    struct fi_ops_mr mr, *real_mr;
    int card;
    atomic_int endpoints_ever;
};
struct mr {
    struct fi_ops fid, *real;
    struct fid_mr *object;
    struct domain *domain;
    struct iovec range;
    uint64_t access, key;
    struct fid *endpoint;
    void *descriptor;
    int closes;
};

static void *real;

__attribute__((constructor)) static void load(void) { real = dlopen("libfabric.so.1", RTLD_NOW); }

static int violation(const char *what) {
    fprintf(stderr, "libfabric shim: %s\n", what);
    violations++;
    return -FI_EINVAL;
}

static int fail_to_close(int *closes) {
    if ((*closes)++) return violation("an object is closed twice");
    failed_closes++;
    return -FI_EIO;
}

struct owner {
    struct fi_ops fid, *real;
    void *memory;
};

static int owner_close(struct fid *fid) {
    struct owner *owner = OUTER(fid->ops, owner, fid);
    int result = owner->real->close(fid);
    if (!result) free(owner->memory), free(owner);
    return result;
}

/* A soak would otherwise measure our own tables. */
static void free_on_close(struct fid *fid, void *memory) {
    struct owner *owner = malloc(sizeof *owner);
    *owner = (struct owner){*fid->ops, fid->ops, memory};
    owner->fid.close = owner_close;
    fid->ops = &owner->fid;
}

static void rename_to(char **name, const char *other) {
    free(*name);
    *name = strdup(other);
}

/* What the real provider offers; FI_MR_BASIC is its name for virtual addresses with its own keys. */
static int ask_tcp(uint32_t version, const char *node, uint64_t flags, const struct fi_info *hints,
                   struct fi_info **info) {
    struct fi_info *ours = REAL(fi_dupinfo, "1.3")(hints);
    /* 1.17's `net` became the `tcp` of later versions. */
    uint32_t real_version = REAL(fi_version, "1.0")();
    rename_to(&ours->fabric_attr->prov_name, real_version < FI_VERSION(1, 18) ? "net" : "tcp");
    if (version > real_version) version = real_version;
    ours->domain_attr->mr_mode = FI_MR_BASIC;
    int result = REAL(fi_getinfo, "1.3")(version, node, NULL, flags, ours, info);
    fi_freeinfo(ours);
    return result;
}

/* The real provider's description of what we described as `info`. */
static struct fi_info *undisguise(const struct fi_info *info);

#include "cards.c"

static struct fi_info *undisguise(const struct fi_info *info) {
    struct fi_info *copy = fi_dupinfo(CARDS ? under_cards : info);
    copy->domain_attr->mr_mode = FI_MR_BASIC;
    return copy;
}

static int mr_close(struct fid *fid) {
    struct mr *mr = OUTER(fid->ops, mr, fid);
    if (STUCK) return fail_to_close(&mr->closes);
    if (mr->endpoint) OUTER(mr->endpoint->ops, endpoint, fid)->registrations--;
    fid->ops = mr->real;
    mr->object->key = mr->key;
    mr->object->mem_desc = mr->descriptor;
    free(mr);
    registered--;
    return fi_close(fid);
}

static int mr_bind(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    struct mr *mr = OUTER(fid->ops, mr, fid);
    if (!BINDS || mr->endpoint || flags) return violation("a registration is bound wrongly");
    mr->endpoint = endpoint;
    OUTER(endpoint->ops, endpoint, fid)->registrations++;
    return 0;
}

static int mr_control(struct fid *fid, int command, void *argument) {
    struct mr *mr = OUTER(fid->ops, mr, fid);
    if (command != FI_ENABLE || !mr->endpoint) return violation("an unbound registration is enabled");
    mr->object->key = mr->key;
    return 0;
}

static int mr_open(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **out) {
    struct domain *domain = OUTER(((struct fid_domain *)fid)->ops, domain, ops);
    if (CARDS && attr->access & FI_REMOTE_WRITE && !(attr->access & FI_RECV))
        return violation("a target that its own card cannot write");
    if (attr->mr_iov->iov_len > PINS) return -FI_ENOMEM;
    int result = domain->real_mr->regattr(fid, attr, flags, out);
    if (result) return result;
    struct fid_mr *object = *out;
    struct mr *mr = malloc(sizeof *mr);
    *mr = (struct mr){{sizeof mr->fid, mr_close, mr_bind, mr_control}, object->fid.ops, object, domain,
                      *attr->mr_iov, attr->access, object->key, NULL, object->mem_desc};
    object->fid.ops = &mr->fid;
    if (CARDS) object->mem_desc = mr;
    if (BINDS) object->key = FI_KEY_NOTAVAIL;
    registered++, ever_registered++;
    return 0;
}

static int endpoint_open(struct fid_domain *object, struct fi_info *info, struct fid_ep **out, void *context) {
    struct domain *domain = OUTER(object->ops, domain, ops);
    /* The real provider opens its connections through this table too. */
    if (info->ep_attr->type != FI_EP_RDM) return domain->real->endpoint(object, info, out, context);
    struct fi_info *copy = undisguise(info);
    int result = domain->real->endpoint(object, copy, out, context);
    fi_freeinfo(copy);
    if (CARDS && !result) make_card_endpoint(*out, domain);
    return result;
}

static int domain_open(struct fid_fabric *object, struct fi_info *info, struct fid_domain **out, void *context) {
    struct fi_info *copy = undisguise(info);
    int result = OUTER(object->ops, fabric, ops)->real->domain(object, copy, out, context);
    fi_freeinfo(copy);
    if (result) return result;
    struct domain *domain = malloc(sizeof *domain);
    *domain = (struct domain){*(*out)->ops, (*out)->ops, *(*out)->mr, (*out)->mr};
    domain->ops.endpoint = endpoint_open;
    domain->mr.regattr = mr_open;
    if (CARDS) domain->ops.cq_open = queue_open, domain->card = info->nic->bus_attr->attr.pci.bus_id;
    (*out)->ops = &domain->ops, (*out)->mr = &domain->mr;
    free_on_close(&(*out)->fid, domain);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    int result = REAL(fi_fabric, "1.1")(CARDS ? under_cards->fabric_attr : attr, out, context);
    if (result) return result;
    struct fabric *fabric = malloc(sizeof *fabric);
    *fabric = (struct fabric){*(*out)->ops, (*out)->ops};
    fabric->ops.domain = domain_open;
    if (CARDS) fabric->ops.eq_open = events_open;
    (*out)->ops = &fabric->ops;
    free_on_close(&(*out)->fid, fabric);
    return 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **info) {
    if ((hints->domain_attr->mr_mode & MODES) != MODES) return -FI_ENODATA;
    int result = CARDS ? list_cards(version, hints, info) : ask_tcp(version, node, flags, hints, info);
    for (struct fi_info *entry = result ? NULL : *info; entry; entry = entry->next)
        entry->domain_attr->mr_mode = MODES;
    return result;
}

void fi_freeinfo(struct fi_info *info) {
    /* A card's description is static. */
    for (struct fi_info *entry = info; CARDS && entry; entry = entry->next) entry->nic = NULL;
    REAL(fi_freeinfo, "1.3")(info);
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo, "1.3")(info); }

const char *fi_strerror(int code) { return REAL(fi_strerror, "1.0")(code); }

#ifdef FORKS
int ibv_is_fork_initialized(void) { return FORKS; }
#endif

uint32_t fi_version(void) {
#ifdef VERSION
    return FI_VERSION(MAJOR, VERSION);
#else
    return REAL(fi_version, "1.0")();
#endif
}
