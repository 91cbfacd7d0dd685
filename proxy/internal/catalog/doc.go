// Package catalog knows what the code in a database can do to a session, and how sure that is.
//
// A function can do whatever a statement can, and its call shows none of it. So one
// Reader for each database reads the sources, on a service connection that no client's
// cancel, role or timeout can touch, and publishes a View. A View answers three questions:
//
//   - Which names have an effect? The scanner looks out for them, so that a client keeps
//     what its functions did. Code that is not read, in C or another language, is listed as such.
//   - May a plan serve another client? Only if every IMMUTABLE function is known to be pure.
//   - Has a type changed that PL/pgSQL may have compiled into a function? No DISCARD undoes that.
//
// Follow a CREATE FUNCTION. The Reader reads every 400 ms, and at once when it is asked.
// A read starts with one query for the versions of all objects that hold code, which returns
// a list only where its digest has changed (objects.go). The new function is fetched and
// scanned, and a sqlscan.Library passes its effects on to the sources that mention its name.
// Then the types that functions declare are compared (types.go), and pg_depend tells which
// relations, operators and types lead to a name with an effect (links.go).
//
// A read that trips over a DROP is repeated at once. After any other failure the View keeps
// what it knew and is Unsure, and the next read goes on from there. Reads run one at a
// time, so a view never replaces a newer one. A database that nobody queries is not read.
// Only the first query after such a rest, and a client that has run DDL, wait for a read.
package catalog
