//! A small, valid greeting or message must not cost much time or memory.

use std::iter::from_fn;
use std::sync::Arc;

use super::*;
use crate::cache::{Description, LayerGroup, Occupancy, PageTable, Pages, Placement, Strides};
use crate::model::{DType, LifeCycle, Model};
use crate::planner::{Area, Wanted};
use crate::request::{Aux, KvSlice, RequestId, RequestParams};
use crate::session::{AfterDelivery, Direction, HeldGrant, HeldSource, Pairing, PeerId};
use crate::topology::{InstanceId, RankId, Roster, Topology};
use crate::wire::{Chunk, Claim, Granted, Message, ToSender, TransferId};

const TOKENS: u32 = 1 << 24;
const BLOCK: u32 = 1 << 20;
const TRANSFER: TransferId = TransferId {
    request: RequestId(1),
    attempt: 0,
    serial: crate::session::Serial(1),
    nonce: None,
    is_shared: false,
};

/// Rank 0 of a model of 64 layers and 8 heads.
fn greeting(topology: &str, block_tokens: u32) -> Greeting {
    let model = Model::attention(64, 8, 1, DType::Byte).unwrap();
    let topology: Topology = topology.parse().unwrap();
    let mut holdings = topology.ranks().map(|rank| rank.holding(&model).unwrap()).peekable();
    let holding = holdings.peek().unwrap().clone();
    let head = u64::from(block_tokens);
    let held = model.buffers().iter().filter(|buffer| !holding.heads(buffer).is_empty());
    let placements = held.enumerate().map(|(region, buffer)| {
        Placement::new(buffer.layer, buffer.role.clone(), region, Strides::new(8 * head, head, 1))
    });
    let table = PageTable::new([LayerGroup::paged(LifeCycle::Full, block_tokens, 16)], placements);
    let cache = Description::new(model.clone(), holding, table, vec![1 << 40; 128]).unwrap();
    let first = cache.member("a:1".into());
    let members = holdings.map(|holding| crate::topology::Member { holding, ..first.clone() }).collect();
    let roster = Arc::new(Roster::new(InstanceId(1), members).unwrap());
    Greeting { roster, rank: RankId(0), cache: Arc::new(cache), checksums: false }
}

fn node(greeting: &Greeting) -> Node {
    let long = Duration::from_secs(60);
    let limits =
        Limits { lease: long, transfer_timeout: long, peer_timeout: long, idle_timeout: long, aux_slots: 1 };
    Node::new(greeting.clone(), limits)
}

fn occupancy(greeting: &Greeting) -> Arc<Occupancy> {
    Occupancy::of_description(greeting.cache.clone()).unwrap()
}

fn params() -> RequestParams {
    RequestParams { ctx_info_endpoint: Some("a:1".into()), ..RequestParams::default().with_id(1) }
}

fn pages() -> Pages {
    Pages::new(TOKENS, [Vec::from_iter(0..16)])
}

fn failure(node: &mut Node) -> String {
    let error = from_fn(|| node.next_action()).find_map(|action| match action {
        Action::Report(_, status) => status.error,
        _ => None,
    });
    error.expect("a failure").to_string()
}

/// Offers `slice` as the only one, to a receiver with blocks of this size.
fn sender(slice: KvSlice, block_tokens: u32) -> Node {
    let ours = greeting("tp1", BLOCK);
    let mut node = node(&ours);
    let source = HeldSource::new(RequestId(1), pages(), &occupancy(&ours));
    let id = node.open_send(&params(), source, AfterDelivery::Release).unwrap();
    let peer = node.accept().unwrap();
    node.push_slice(id, slice).unwrap();
    node.finish(id, Aux::default());
    node.on_connected(peer, Pairing::new(Direction::Send, &ours, &greeting("tp1", block_tokens)).unwrap());
    let grant =
        Some(Granted { wanted: Wanted::all(TOKENS), blocks: [Vec::new()].into(), whole_groups: Vec::new() });
    let claim = Claim {
        resumed: None,
        tag: None,
        prompt_hash: None,
        generation_first: false,
        probe: false,
        priority: 0,
        timeout_ms: 1,
        grant,
    };
    node.on_message(peer, Message::ToSender(TRANSFER, ToSender::Claim(claim)));
    node
}

fn discovering(theirs: &Greeting) -> (Node, Greeting) {
    let ours = greeting("tp8", BLOCK);
    let mut node = node(&ours);
    node.open_receive(&params(), Some(HeldGrant::new(RequestId(1), pages().into(), &occupancy(&ours))))
        .unwrap();
    node.on_discovered("a:1", Ok(theirs.clone()));
    (node, ours)
}

fn receiver(block_tokens: u32) -> Node {
    let theirs = greeting("tp1", block_tokens);
    let (mut node, ours) = discovering(&theirs);
    node.on_connected(PeerId(1), Pairing::new(Direction::Receive, &ours, &theirs).unwrap());
    node
}

#[test]
fn a_peers_tiny_blocks_are_refused_before_a_long_prompt_is_planned() {
    for mut node in [sender(KvSlice::all(), 1), receiver(1)] {
        let failure = failure(&mut node);
        assert!(failure.contains("16777216 runs of tokens"), "{failure}");
    }
}

#[test]
fn a_gap_is_found_without_a_look_at_every_token() {
    for (slice, expected) in [
        (KvSlice::all().layers(0..63), "block 0 of layer 63 is wanted"),
        (KvSlice::chunk(0..TOKENS - 1), "block 15 of layer 0 is wanted"),
    ] {
        let failure = failure(&mut sender(slice, BLOCK));
        assert!(failure.contains(expected), "{failure}");
    }
}

#[test]
fn open_slices_may_not_overlap() {
    let mut node = receiver(BLOCK);
    let mut place = |tokens| {
        let area = Area { tokens, ..Area::ALL };
        node.place(PeerId(1), &Chunk::new(TRANSFER, area, 0..1, 0)).is_some()
    };
    assert_eq!([0..8, 0..8, 8..16, 15..17].map(&mut place), [true, true, true, false]);
    assert!(failure(&mut node).contains("two slices that overlap"));
}

#[test]
fn each_of_many_equal_groups_is_asked_at_its_own_ranks() {
    let (mut node, _) = discovering(&greeting("dp256tp2pp2", BLOCK));
    let dialled = from_fn(|| node.next_action()).filter_map(|action| match action {
        Action::Dial { expected, .. } => Some(expected.rank.0),
        _ => None,
    });
    assert!(dialled.eq((0..256).flat_map(|group| [2 * group, 512 + 2 * group])));
}
