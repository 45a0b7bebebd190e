//! The types that a schema allows at each place in a value. A parser needs them where a format writes `12` and `"12"`
//! alike.

use std::collections::{BTreeMap, HashMap};

use super::{Document, Shape, Term, Types};
use crate::error::Result;

/// A place in a value, such as the items of one of its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(u32);

impl Place {
    /// The whole value, which is an object.
    pub const ROOT: Self = Self(0);
    /// A place that the schema says nothing about.
    const UNKNOWN: Self = Self(u32::MAX);
}

/// The way from an object or an array to a place in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step<Key> {
    Member(Key),
    OtherMembers,
    Item(usize),
    OtherItems,
}

#[derive(Clone, Debug)]
struct Link {
    from: Place,
    step: Step<Box<str>>,
    to: Place,
}

impl Link {
    fn order(&self) -> (Place, Step<&str>) {
        let step = match &self.step {
            Step::Member(key) => Step::Member(&**key),
            Step::OtherMembers => Step::OtherMembers,
            Step::Item(index) => Step::Item(*index),
            Step::OtherItems => Step::OtherItems,
        };
        (self.from, step)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Outline {
    /// The types at each place. Any type is possible at a place beyond these.
    types: Box<[Types]>,
    /// In ascending [`Link::order`].
    links: Box<[Link]>,
}

impl Outline {
    /// A call can be read without the types, so a schema that is too complex gives only its outer places.
    pub fn new(document: &mut Document) -> Self {
        let wanted = vec![vec![vec![Term::new(document.root)]]];
        let mut builder = Builder { document, wanted, places: HashMap::new(), links: Vec::new() };
        let mut types = Vec::new();
        while types.len() < builder.wanted.len()
            && let Ok(found) = builder.visit(Place(types.len() as u32))
        {
            types.push(found);
        }
        Self { types: types.into(), links: builder.links.into() }
    }

    pub fn types(&self, place: Place) -> Types {
        self.types.get(place.0 as usize).copied().unwrap_or(Types::ALL)
    }

    /// The keys that the schema lists for the whole value.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.links.iter().map_while(|link| match link.order() {
            (Place::ROOT, Step::Member(key)) => Some(key),
            _ => None,
        })
    }

    fn follow(&self, from: Place, step: Step<&str>) -> Option<Place> {
        let index = self.links.binary_search_by(|link| link.order().cmp(&(from, step))).ok()?;
        Some(self.links[index].to)
    }

    /// The place of an object's member, if the schema lists its key.
    pub fn listed(&self, object: Place, key: &str) -> Option<Place> {
        self.follow(object, Step::Member(key))
    }

    pub fn member(&self, object: Place, key: &str) -> Place {
        self.listed(object, key).or(self.follow(object, Step::OtherMembers)).unwrap_or(Place::UNKNOWN)
    }

    pub fn item(&self, array: Place, index: usize) -> Place {
        self.follow(array, Step::Item(index))
            .or(self.follow(array, Step::OtherItems))
            .unwrap_or(Place::UNKNOWN)
    }

    pub fn heap_bytes(&self) -> usize {
        let keys =
            self.links.iter().map(|link| if let Step::Member(key) = &link.step { key.len() } else { 0 });
        keys.chain([size_of_val(&*self.types), size_of_val(&*self.links)]).map(Self::allocation_bytes).sum()
    }

    /// The most memory that an allocation of this size takes.
    pub fn allocation_bytes(size: usize) -> usize {
        if size == 0 { 0 } else { size + 32 }
    }
}

/// What describes a place: a value there fits all terms of one of these lists.
type Union<'a> = Vec<Vec<Term<'a>>>;

struct Builder<'a, 'd> {
    document: &'d mut Document<'a>,
    /// The description of each place that has been found, outer places first.
    wanted: Vec<Union<'a>>,
    /// Equal descriptions share a place, which ends the recursion of a schema that refers to itself.
    places: HashMap<Union<'a>, Place>,
    links: Vec<Link>,
}

impl<'a> Builder<'a, '_> {
    /// Returns the types at a place, and adds the links from it in their order.
    fn visit(&mut self, place: Place) -> Result<Types> {
        let allowed = if place == Place::ROOT { Types::OBJECT } else { Types::ALL };
        let mut shapes = Vec::new();
        for terms in std::mem::take(&mut self.wanted[place.0 as usize]) {
            shapes.extend(self.document.shapes(&terms, allowed)?);
        }
        let of_type = |types: Types| shapes.iter().filter(move |shape| shape.types.overlaps(types));

        let mut listed: BTreeMap<&str, Union> = BTreeMap::new();
        let mut others = Union::new();
        for shape in of_type(Types::OBJECT) {
            for key in shape.keys() {
                self.document.spend(shape.objects.len())?;
                listed.entry(key).or_default().push(shape.own_terms(key));
            }
            for schema in &shape.objects {
                let patterns =
                    schema["patternProperties"].as_object().into_iter().flat_map(|all| all.values());
                let schemas = patterns.chain(schema.get("additionalProperties").filter(|it| it.is_object()));
                others.extend(schemas.map(|schema| vec![Term::new(schema)]));
            }
        }
        for (key, union) in listed {
            self.link(place, Step::Member(key.into()), union)?;
        }
        self.link(place, Step::OtherMembers, others)?;

        let length = of_type(Types::ARRAY).map(Shape::tuple_length).max().unwrap_or(0);
        for (index, step) in (0..length).map(Step::Item).chain([Step::OtherItems]).enumerate() {
            self.link(place, step, of_type(Types::ARRAY).map(|shape| shape.item_terms(index)).collect())?;
        }
        Ok(shapes.iter().fold(Types::NONE, |types, shape| types.or(shape.types)))
    }

    fn link(&mut self, from: Place, step: Step<Box<str>>, mut union: Union<'a>) -> Result<()> {
        self.document.spend(union.iter().map(|terms| 4 + 2 * terms.len()).sum())?;
        union.dedup();
        if !union.is_empty() {
            let to = *self.places.entry(union).or_insert_with_key(|union| {
                self.wanted.push(union.clone());
                Place(self.wanted.len() as u32 - 1)
            });
            self.links.push(Link { from, step, to });
        }
        Ok(())
    }
}
