// Ordinary work with the JDBC driver, on the server that libpq's variables name.

import java.io.StringReader;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import org.postgresql.PGConnection;
import org.postgresql.PGNotification;

public class Jdbc {
    static Connection connect(String options) throws SQLException {
        return DriverManager.getConnection("jdbc:postgresql://" + System.getenv("PGHOST") + ":" + System.getenv("PGPORT")
            + "/" + System.getenv("PGDATABASE") + "?user=" + System.getenv("PGUSER") + options);
    }

    static void equal(Object got, Object want) {
        if (!want.equals(got)) {
            throw new AssertionError("got " + got + ", want " + want);
        }
    }

    static ResultSet firstRow(PreparedStatement statement) throws SQLException {
        ResultSet rows = statement.executeQuery();
        equal(rows.next(), true);
        return rows;
    }

    public static void main(String[] args) throws Exception {
        List<PGConnection> listeners = new ArrayList<>();
        for (int i = 0; i < 8; i++) {
            Connection listener = connect("");
            listener.createStatement().execute("LISTEN items");
            listeners.add(listener.unwrap(PGConnection.class));
        }

        Connection writer = connect("&autosave=always"), reader = connect("&ApplicationName=shop");
        reader.createStatement().execute("CREATE SCHEMA shop; CREATE TABLE shop.item(id serial, n int, added date DEFAULT '2020-02-01')");
        reader.setSchema("shop");
        writer.setTransactionIsolation(Connection.TRANSACTION_REPEATABLE_READ);
        writer.setAutoCommit(false);
        // From its fifth use a statement has a name on the server, and binary results.
        PreparedStatement insert = writer.prepareStatement("INSERT INTO shop.item(n) VALUES (?)");
        PreparedStatement announce = writer.prepareStatement("SELECT pg_notify('items', ?)");
        PreparedStatement count = reader.prepareStatement("SELECT count(*), max(added), current_setting('application_name') FROM item");
        PreparedStatement everything = reader.prepareStatement("SELECT * FROM item");
        for (int turn = 1; turn <= 12; turn++) {
            for (int i = 0; i < 3; i++) {
                insert.setInt(1, turn);
                insert.addBatch();
            }
            insert.executeBatch();
            writer.unwrap(PGConnection.class).getCopyAPI().copyIn("COPY shop.item(n) FROM STDIN", new StringReader(turn + "\n"));
            announce.setString(1, "turn " + turn);
            announce.execute();
            writer.commit();

            ResultSet row = firstRow(count);
            equal(row.getInt(1) + " " + row.getDate(2) + " " + row.getString(3), 4 * turn + " 2020-02-01 shop");
            equal(firstRow(everything).getMetaData().getColumnCount(), 3);
            for (PGConnection listener : listeners) {
                PGNotification[] heard = listener.getNotifications(60_000);
                equal(heard.length + " " + heard[0].getParameter(), "1 turn " + turn);
            }
        }

        // It prepares anew when told that the result type has changed.
        reader.createStatement().execute("ALTER TABLE item ADD COLUMN more text");
        equal(firstRow(everything).getMetaData().getColumnCount(), 4);

        PreparedStatement inParts = writer.prepareStatement("SELECT n FROM shop.item");
        inParts.setFetchSize(5);
        int fetched = 0;
        for (ResultSet rows = inParts.executeQuery(); rows.next(); ) {
            fetched++;
        }
        writer.commit();
        equal(fetched, 48);
        equal(writer.getTransactionIsolation(), Connection.TRANSACTION_REPEATABLE_READ);
        equal(reader.getMetaData().getTables(null, "shop", "item", null).next(), true);

        PreparedStatement sleep = reader.prepareStatement("SELECT pg_sleep(600)");
        sleep.setQueryTimeout(1);
        try {
            sleep.execute();
            throw new AssertionError("the query was not cancelled");
        } catch (SQLException cancelled) {
            equal(cancelled.getSQLState(), "57014");
        }
        equal(reader.isValid(60), true);
        System.out.println("JDBC " + reader.getMetaData().getDriverVersion());
    }
}
