//! Inputs that are huge or endless get an error, and the largest that are allowed do not.

use std::iter::{once, repeat};

use disagg_transceiver::{
    AllowList, Buffer, BufferTensor, DType, Holding, KvCache, KvCacheManager, Model, PageTable, Pages,
    Result, Role, Secrets, Topology, Transceiver,
};

/// One byte for each token.
fn tiny() -> Model {
    Model::new(1, [Buffer::new(0, Role::KEY, DType::Byte, 1)]).unwrap()
}

fn cache(model: &Model, block_tokens: u32, capacity_tokens: u32) -> Result<KvCacheManager> {
    KvCacheManager::builder(model).block_tokens(block_tokens).capacity_tokens(capacity_tokens).build()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let error = result.err().expect("a refusal");
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn a_holding_of_endless_layers_is_refused() {
    let hold = |holding| KvCacheManager::builder(&tiny()).holding(holding).capacity_tokens(8).describe();
    assert_refused(hold(Holding::layers(0..u32::MAX)), "at most 65536 layers");
    assert_refused(hold(Holding::layers(repeat(0))), "at most 65536 layers");
    hold(Holding::layers(0..65_536)).unwrap();
}

#[test]
fn a_topology_of_endless_stages_or_ranks_is_refused() {
    assert_refused(Topology::default().pp_stages(repeat(1)).rank(0).holding(&tiny()), "1 to 1024 ranks");
    let holdings = |size| -> Result<Vec<_>> {
        let ranks: Vec<_> = Topology::default().tp(size).ranks().collect();
        ranks.iter().map(|rank| rank.holding(&tiny())).collect()
    };
    assert_refused(holdings(u32::MAX), "1 to 1024 ranks");
    assert_eq!(holdings(1024).unwrap().len(), 1024);
}

#[test]
fn endless_block_lists_are_refused() {
    let cache = cache(&tiny(), 4, 8).unwrap();
    let transceiver = Transceiver::builder(&cache).start_blocking().unwrap();
    let offer = |pages| transceiver.send(&transceiver.params().with_id(1), &pages);
    assert_refused(offer(Pages::new(4, once(0..u32::MAX))), "at most 8388608 entries");
    assert_refused(offer(Pages::new(4, repeat(repeat(0)))), "block lists");
    assert_refused(offer(Pages::new(4, repeat(0..0))), "block lists");
    assert_eq!(Pages::new(4, once(0..1 << 23)).blocks()[0].len(), 1 << 23);
}

#[test]
fn endless_tensors_secrets_and_allowed_endpoints_are_refused() {
    let tensor = cache(&tiny(), 4, 8).unwrap().tensor(0, &Role::KEY).unwrap();
    let tensors = repeat(BufferTensor::new(0, Role::KEY, tensor, "BHND"));
    assert!(KvCache::from_tensors(&tiny(), Holding::whole(&tiny()), tensors).is_err());
    assert_refused(Secrets::new(repeat([7; 16])), "at most two");
    assert_refused(AllowList::new(repeat("127.0.0.1")), "at most 65536 entries");
    AllowList::new(std::iter::repeat_n("127.0.0.1", 65_536)).unwrap();
}

#[test]
fn an_endless_page_table_is_refused() {
    let cache = cache(&tiny(), 4, 8).unwrap();
    let PageTable { groups, placements, .. } = cache.description().table().clone();
    let register = |table| KvCache::new(&tiny(), Holding::whole(&tiny()), table, cache.regions().to_vec());
    assert_refused(register(PageTable::new(repeat(groups[0]), placements.clone())), "at most 256");
    assert_refused(register(PageTable::new(groups.clone(), repeat(placements[0].clone()))), "twice");
    register(PageTable::new(groups, placements)).unwrap();
}

#[test]
fn more_pages_than_can_be_counted_are_refused() {
    assert_refused(cache(&tiny(), 1, u32::MAX), "use larger blocks");
    assert_refused(cache(&tiny(), 1, 8).unwrap().allocate(1 << 24), "use larger blocks");
}

#[test]
fn a_read_of_more_than_the_pool_holds_is_refused_once_it_is_huge() {
    let wide = Model::new(1, [Buffer::new(0, Role::KEY, DType::Byte, 1 << 20)]).unwrap();
    let cache = cache(&wide, 1, 1).unwrap();
    let pages = Pages::new(1 << 20, [vec![0; 1 << 20]]);
    assert_refused(cache.read(&pages, 0, &Role::KEY, 0..u32::MAX), "read fewer at a time");
    assert_eq!(cache.read(&pages, 0, &Role::KEY, 0..2).unwrap().len(), 2 << 20);
}
