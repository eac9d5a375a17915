//! Buffers that share bytes are refused, however they are strided.

use std::collections::BTreeSet;

use disagg_testkit::cases::for_each_seed;
use disagg_tests::assert_error;
use disagg_transceiver::*;

fn model() -> Model {
    Model::attention(1, 2, 4, DType::Byte).unwrap()
}

/// A buffer of 2 heads of 4 bytes, in blocks of 2 tokens.
#[derive(Clone, Copy, Debug)]
struct View {
    offset: u64,
    blocks: u32,
    strides: Strides,
}

impl View {
    fn dense(offset: u64, blocks: u32, block_stride: u64) -> Self {
        Self { offset, blocks, strides: Strides::new(block_stride, 8, 4) }
    }

    /// Any order of the axes, with any gaps.
    fn random(rng: &mut fastrand::Rng) -> Self {
        let mut order = [0, 1, 2];
        rng.shuffle(&mut order);
        let mut strides = [0; 3];
        let mut extent = 4;
        for axis in order {
            strides[axis] = extent + 4 * rng.u64(..4) + u64::from(rng.u32(..8) == 0);
            extent += strides[axis] * [2, 1, 1][axis];
        }
        Self {
            offset: 2 * rng.u64(..60),
            blocks: 3,
            strides: Strides::new(strides[0], strides[1], strides[2]),
        }
    }

    fn bytes(self) -> BTreeSet<u64> {
        let Strides { block, head, token, .. } = self.strides;
        let blocks = (0..u64::from(self.blocks)).map(|page| self.offset + page * block);
        let rows = blocks.flat_map(|start| [0, head, token, head + token].map(|row| start + row));
        rows.flat_map(|row| row..row + 4).collect()
    }
}

/// Each view gets a region of its own, so only their addresses show that they share memory.
fn register(views: [View; 2], groups: [usize; 2]) -> Result<KvCache> {
    let memory = Region::allocate(Device::Host, 4096)?;
    let regions = views.iter().map(|view| memory.slice(view.offset..4096)).collect::<Result<_>>()?;
    let place = |at: usize, role| Placement::new(0, role, at, views[at].strides).in_group(groups[at]);
    let layer_groups =
        views[..=groups[1]].iter().map(|view| LayerGroup::paged(LifeCycle::Full, 2, view.blocks));
    let table = PageTable::new(layer_groups, [place(0, Role::KEY), place(1, Role::VALUE)]);
    KvCache::new(&model(), Holding::whole(&model()), table, regions)
}

#[test]
fn two_buffers_of_a_group_are_refused_exactly_when_they_have_a_byte_in_common() {
    let mut interleaved = 0;
    for_each_seed(3000, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let keys = View::random(&mut rng);
        let mut values = View::random(&mut rng);
        if rng.bool() {
            values.strides = keys.strides;
        }
        let [ours, theirs] = [keys, values].map(View::bytes);
        match register([keys, values], [0, 0]) {
            Ok(_) => assert!(ours.is_disjoint(&theirs), "{keys:?} and {values:?}"),
            Err(error) => {
                assert!(!ours.is_disjoint(&theirs), "{keys:?} and {values:?}: {error}");
                assert_error(&error, ErrorKind::Invalid, &["layer 0 key", "layer 0 value", "share bytes"]);
            }
        }
        let is_nested = ours.first() < theirs.last() && theirs.first() < ours.last();
        interleaved += u32::from(is_nested && ours.is_disjoint(&theirs));
    });
    assert!(
        interleaved > 100 || std::env::var_os("DISAGG_TEST_SEED").is_some(),
        "only {interleaved} were close"
    );
}

#[test]
fn layer_groups_may_share_a_pool_but_not_with_shifted_page_numbers() {
    register([View::dense(0, 8, 16); 2], [0, 1]).unwrap();
    let shifted = register([View::dense(0, 8, 16), View::dense(16, 8, 16)], [0, 1]);
    assert_error(&shifted.unwrap_err(), ErrorKind::Invalid, &["share bytes", "number its pages alike"]);
}

#[test]
fn a_large_page_of_a_shared_pool_keeps_out_the_small_pages_inside_it() {
    let large = View { offset: 0, blocks: 4, strides: Strides::new(32, 16, 12) };
    let rank = Transceiver::builder(&register([large, View::dense(0, 8, 16)], [0, 1]).unwrap());
    let rank = rank.start_blocking().unwrap();
    let receive = |id: u64, large: u32, small: u32| {
        rank.receive(&rank.params().with_id(id), Pages::new(2, [[large], [small]]))
    };
    let _first = receive(1, 1, 7).unwrap();
    for (large, small) in [(0, 2), (0, 3), (3, 4)] {
        assert_error(&receive(2, large, small).unwrap_err(), ErrorKind::Invalid, &["granted to request 1"]);
    }
    let _beside_it = receive(2, 2, 1).unwrap();
}

#[test]
fn thousands_of_buffers_in_one_slot_are_told_apart() {
    let model = Model::attention(4096, 1, 16, DType::Nvfp4).unwrap();
    KvCacheManager::builder(&model).block_tokens(1).capacity_tokens(2).build().unwrap();
}
